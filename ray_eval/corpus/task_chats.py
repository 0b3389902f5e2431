"""Puts a question in a model's chat template, as lm-evaluation-harness does."""

import json

import jinja2

from ray_eval.core.errors import InputError, summarize
from ray_eval.corpus.chat_templates import ChatTemplate
from ray_eval.corpus.messages import Message
from ray_eval.corpus.prompts import RenderedQuestion


def in_template(question: RenderedQuestion, template: ChatTemplate) -> RenderedQuestion:
    """Takes a question whose prompts are the JSON of their messages. An empty one stays so."""
    try:
        chats = {prompt for prompt, _ in question.pairs if prompt}
        texts = {chat: _rendered(json.loads(chat), template) for chat in chats}
    except Exception as error:  # A template is a program, and can fail in any way.
        raise InputError(
            f"{question.place}: the model's chat template refuses it ({summarize(error)}). Remove "
            "chat_template, or name another tokenizer with --tokenizer."
        ) from None
    pairs = [(texts.get(prompt, ""), ending) for prompt, ending in question.pairs]
    return question._replace(pairs=pairs)


def _rendered(messages: list[Message], template: ChatTemplate) -> str:
    is_begun = messages[-1]["role"] == "assistant"

    def render(some: list[Message]) -> str:
        variables = {"continue_final_message": is_begun}
        return template.render(some, variables, add_generation_prompt=not is_begun)

    try:
        return render(messages)
    except jinja2.TemplateError:  # It may have no system role.
        return render([message for message in messages if message["role"] != "system"])

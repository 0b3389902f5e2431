"""Has a task render its requests, and makes a record of each question."""

import itertools
import json
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.corpus.lm_eval.inside.finding import GENERATES
from ray_eval.corpus.lm_eval.inside.members import Member
from ray_eval.corpus.lm_eval.inside.trials import Trial, outcome_of, try_metrics

Record = dict[str, Any]


class _Chat(str):
    """Stands for a prompt in a chat template, which each model's tokenizer applies later."""

    messages: str


def records_of(member: Member) -> tuple[list[Record], str]:
    """Returns each question's record, and a hash of the metrics that they got on trial."""
    task = member.task
    is_chat = member.settings.is_chat
    task.build_all_requests(
        limit=member.settings.limit,
        apply_chat_template=is_chat,
        fewshot_as_multiturn=True,
        chat_template=_as_chat if is_chat else None,
    )
    if any(instance.request_type == "generate_until" for instance in task.instances):
        raise InputError(f"{member.name} {GENERATES}")
    records = []
    trials = []
    for number, own in itertools.groupby(task.instances, lambda instance: instance.doc_id):
        requests = [instance.args for instance in sorted(own, key=lambda instance: instance.idx)]
        record, trial = _record(member, number, requests)
        records.append(record)
        trials.append(trial)
    task.instances.clear()
    if any(trial.asks_greedy for trial in trials):  # A trial may not reach it in every question.
        records = [record | {"asks_greedy": True} for record in records]
    return records, outcome_of(member, trials)


def _record(member: Member, number: int, requests: list[tuple[str, ...]]) -> tuple[Record, Trial]:
    place = f"{member.name}, question {number}"
    if not all(isinstance(text, str) for request in requests for text in request):
        raise InputError(f"{place}: its prompt or target is not text. Fix the task's doc_to_*.")
    if member.is_text:
        return {"text": requests[0][0]}, try_metrics(member, number, 1, 1)

    task = member.task
    options = [ending.removeprefix(" ") for _, ending in requests]
    targets = [0]
    if task.OUTPUT_TYPE == "multiple_choice" and task.config.doc_to_choice is not None:
        options = list(map(str, task.doc_to_choice(member.doc(number))))[: len(requests)]
        targets = _targets(task, member.doc(number), options)
    trial = try_metrics(member, number, len(requests), len(options))
    rights = trial.rewarded or targets
    # The whitespace that ends a prompt is scored, so an empty choice may have a token. It has no
    # bytes, and so cannot be the answer whose loss is taken.
    preferred = [one for one in targets if one in rights] + (rights or list(range(len(options))))
    answer = next((one for one in preferred if requests[one][1]), None)
    have_tokens = all(
        ending or isinstance(context, _Chat) or context[-1:].isspace()
        for context, ending in requests
    )
    if answer is None or not have_tokens:
        raise InputError(f"{place}: a choice is empty, and has nothing to score. Fix its data.")

    numbers: dict[str, int] = {}
    listed = [
        [numbers.setdefault(_prompt(member, context), len(numbers)), ending]
        for context, ending in requests
    ]
    record = {
        "contexts": list(numbers),
        "requests": listed,
        "options": options,
        "answer": answer,
        "rights": rights,
        "asks_greedy": False,
        "definition": trial.definition,
    }
    return record, trial


def _targets(task: Any, doc: Any, options: list[str]) -> list[int]:
    """Returns the right choices, as lm-eval's usual `process_results` reads them."""
    target = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    if isinstance(target, str):
        return [options.index(target)] if target in options else []
    targets = target if isinstance(target, list) else [target]
    return [choice for choice in range(len(options)) if choice in targets]


def _as_chat(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> _Chat:
    """Where there is no generation prompt, the last message is the assistant's."""
    chat = _Chat("chat")
    chat.messages = json.dumps(messages, ensure_ascii=False)
    return chat


def _prompt(member: Member, context: str) -> str:
    """Returns its text or, for a chat, the JSON of its messages."""
    if isinstance(context, _Chat):
        return context.messages
    if member.settings.is_chat and context:
        raise InputError(
            f"{member.name} writes its own prompts round the chat template. Remove chat_template."
        )
    return context

"""Reads a question from a record, by a template or from the usual fields."""

import itertools
import re
from collections.abc import Iterator, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.cells import is_null, unpacked
from ray_eval.corpus.field_names import fold
from ray_eval.corpus.fields import Record
from ray_eval.corpus.templates import as_text, evaluate, fill, is_vacant
from ray_eval.spec.job import Template

# What published tasks call the texts that a model must read, or choose from.
_PROMPT_FIELDS = {
    *itertools.chain(*(fields.QUESTION_FIELDS[part] for part in ("context", "choices", "ending"))),
    *("question", "question_stem", "stem", "goal", "prompt", "instruction", "input", "options"),
    *("passage", "paragraph", "article", "story", "support", "background", "hint"),
    *("premise", "hypothesis", "sentence", "situation", "scenario", "dialogue", "system"),
    *("problem", "claim"),
}
_SPACES = " \t\N{NO-BREAK SPACE}"


class Question(NamedTuple):
    """One context with several endings, several contexts with one, or one of each."""

    contexts: Sequence[str]
    endings: Sequence[str]
    answer: object = None
    intro: str = ""
    """The text that goes before the examples."""

    @property
    def options(self) -> Sequence[str]:
        """Returns the texts that differ between the choices."""
        return self.contexts if len(self.contexts) > 1 else self.endings

    def pair(self, choice: int) -> tuple[str, str]:
        """Returns a choice's context and ending."""
        if len(self.contexts) > 1:
            return self.contexts[choice], self.endings[0]
        return self.contexts[0], self.endings[choice]


def read_question(record: Record, template: Template) -> Question:
    """Fills in a template. A part that it leaves out comes from the usual field for that part."""
    template = _without_vacant_options(template, record)
    intro = fill(template.intro, record)
    context = _read_part(record, template, "context")
    has_ending = template.ending or (
        _usual_field(record, "choices") is None and _usual_field(record, "ending") is not None
    )
    if template.choices or not has_ending:
        choices = without_padding(as_choices(_read_part(record, template, "choices")))
        answer = _read_part(record, template, "answer")
        return Question([as_text(context, "context")], choices, answer, intro)

    endings = [as_text(_read_part(record, template, "ending"), "ending")]
    if _is_several(context, record, template):
        contexts = without_padding(as_choices(context, "contexts"))
        return Question(contexts, endings, _read_part(record, template, "answer"), intro)
    return Question([as_text(context, "context")], endings, None, intro)


def with_one_space(question: Question) -> Question:
    """Removes the spaces after its contexts and round its endings. One is put between them."""
    contexts = []
    for context in question.contexts:
        kept = context.rstrip(_SPACES)
        if kept.endswith("\n"):  # What begins a line is indentation, whichever side it is on.
            contexts.append(context.removesuffix(" "))
        else:
            contexts.append(kept)
    is_indented = all(context.endswith("\n") for context in question.contexts)
    endings = [
        ending.removeprefix(" ").rstrip(_SPACES) if is_indented else ending.strip(_SPACES)
        for ending in question.endings
    ]
    return question._replace(contexts=contexts, endings=endings)


def unshown_texts(record: Record, question: Question) -> dict[str, list[str]]:
    """Returns the fields that have a text which is neither in the prompt nor among the choices."""
    texts = [question.intro, *question.contexts, *question.endings]
    shown = " ".join(" ".join(texts).split())
    found = {
        name: [text for text in _texts_in(unpacked(value)) if " ".join(text.split()) not in shown]
        for name, value in record.items()
        if value not in texts
    }
    return {name: missing for name, missing in found.items() if missing}


def check_all_is_shown(record: Record, question: Question, read: Sequence[str] = ()) -> None:
    """Refuses a field that belongs in the prompt and is not in it. `read` are known to be used."""
    for name, texts in unshown_texts(record, question).items():
        word = re.sub(r"[_ ]?(text|\d+)$", "", fold(name.partition(".")[0]))
        asks = not read and texts[0].rstrip().endswith("?")
        if (word in _PROMPT_FIELDS or asks) and word not in read:
            raise not_shown(name, read[0] if read else "context")


def not_shown(name: str, context_field: str = "context") -> InputError:
    return InputError(
        f"the model would not see its field {name!r}. Word the prompt in the corpus's 'task', as "
        f"in {_template_showing(name, context_field)}. The model then sees only the fields that "
        "you name."
    )


def as_choices(value: object, name: str = "choices") -> list[str]:
    choices = unpacked(value)
    if not isinstance(choices, list):
        raise InputError(
            f'its {name} are {fields.describe_type(choices)}. Give a list, as ["yes", "no"].'
        )
    if len(choices) < 2:
        raise InputError(
            f"it has {len(choices)} choice(s). Give two or more, or in their place an 'ending' "
            "that the model must write."
        )
    return ["" if is_null(choice) else as_text(choice, "choice") for choice in choices]


def usual_choices(record: Record) -> Any:
    """Returns the field `choices`, or else the columns A, B, C and so on."""
    choices = _usual_field(record, "choices")
    if choices is not None:
        return choices
    names = {name.strip().upper() for name in record}
    letters = itertools.takewhile(names.__contains__, ascii_uppercase)
    columns = [fields.get(record, letter) for letter in letters]
    if not columns:
        raise _missing("choices")
    return without_padding(as_choices(columns))


def usual_answer(record: Record) -> Any:
    return _read_part(record, Template(), "answer")


def _without_vacant_options(template: Template, record: Record) -> Template:
    """Drops the last options that are empty: a line such as "D. {fourth}", and the choice D."""
    context = template.context
    if not (isinstance(context, str) and isinstance(template.choices, tuple)):
        return template
    choices = template.choices
    while len(choices) > 2:
        line = re.search(rf"\n[ (]*{re.escape(choices[-1].strip(' ().'))}[.):].*", context)
        if not (line and is_vacant(line[0], record)):
            break
        context = context.replace(line[0], "", 1)
        choices = choices[:-1]
    return template.model_copy(update={"context": context, "choices": choices})


def without_padding(options: list[str]) -> list[str]:
    """Drops the empty cells after the last option of a question that has fewer than others."""
    count = len(options)
    while count > 2 and not options[count - 1].strip():
        count -= 1
    return options[:count]


def _is_several(context: object, record: Record, template: Template) -> bool:
    names = ("contexts", "context_options") if template.context is None else ()
    if isinstance(context, list) or any(fields.get(record, name, None) for name in names):
        return True
    listed = unpacked(context)  # as a CSV file holds them
    if not isinstance(listed, list):
        return bool(template.answer) and str(context).startswith("[")  # a broken list
    are_texts = len(listed) > 1 and all(isinstance(item, str | None) for item in listed)
    return are_texts or bool(template.answer)


def _read_part(record: Record, template: Template, part: str) -> Any:
    pattern = getattr(template, part)
    if isinstance(pattern, str):
        return evaluate(pattern, record)
    if pattern is not None:
        return ["" if is_vacant(item, record) else fill(item, record) for item in pattern]
    value = usual_choices(record) if part == "choices" else _usual_field(record, part)
    if value is None:
        raise _missing(part)
    return value


def _usual_field(record: Record, part: str) -> Any:
    for name in fields.QUESTION_FIELDS[part]:
        value = fields.get(record, name, None)
        if value is not None:
            return value
    return None


def _missing(part: str) -> InputError:
    return InputError(
        f"it has no {part!r}. Fix the record, or say where that is in the corpus's 'task'."
    )


def _template_showing(name: str, context_field: str) -> str:
    passage, question = (context_field, name) if "question" in name else (name, context_field)
    return rf'{{context: "{{{passage}}}\nQuestion: {{{question}}}\nAnswer:"}}'


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)

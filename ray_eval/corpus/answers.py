"""Works out which of a question's choices its answer names."""

import re
from collections import Counter
from collections.abc import Iterable

from ray_eval.core.errors import InputError
from ray_eval.corpus.questions import Question
from ray_eval.spec.job import Answers

_ANSWER_FORMATS: dict[Answers, str] = {
    "from-0": "numbers from 0",
    "from-1": "numbers from 1",
    "letters": "letters",
    "text": "the choices' text",
}
_TRUTHS = {"false": False, "true": True}
_YES_OR_NO = _TRUTHS | {"no": False, "yes": True}


def right_choice(question: Question, answer_format: Answers | None) -> int:
    """Returns the choice that the answer names.

    A letter or a text that can mean only one choice is accepted under any format.
    """
    count = len(question.options)
    if count == 1:
        return 0
    answer = question.answer
    meanings = _meanings(question)
    if answer_format in meanings:
        return meanings[answer_format]
    if _is_number(answer) and answer_format:
        raise InputError(
            f"the answer {answer!r} is out of range: there are {count} choices, and answers are "
            f"read as {_ANSWER_FORMATS[answer_format]}. Fix the record, or set --answers."
        )
    choices = set(meanings.values())
    if len(choices) == 1:
        return choices.pop()
    if choices:
        raise InputError(f"the answer {answer!r} is a letter and another choice. Set --answers.")
    raise InputError(
        f"the answer {answer!r} is none of the {count} choices. Give a choice's number, its "
        "letter or its text."
    )


def infer_answer_format(
    questions: Iterable[Question], source: object, likely: Answers | None = None
) -> Answers | None:
    """Returns the format that fits the most answers. Refuses if two fit all, and disagree.

    `likely` settles that, if it is one of them.
    """
    # Only the distinct meanings are counted, so memory does not grow with the questions.
    of_numbers: Counter[tuple[tuple[Answers, int], ...]] = Counter()
    of_others: Counter[tuple[tuple[Answers, int], ...]] = Counter()
    for question in questions:
        meanings = _meanings(question) if len(question.options) > 1 else {}
        if "from-0" in meanings and not _is_number(question.answer) and likely != "from-0":
            raise InputError(
                f"{source}: its answers are true or false, and its choices do not say which is "
                "which. Put the choice for false first, and give --answers from-0."
            )
        counter = of_numbers if _is_number(question.answer) else of_others
        counter[tuple(meanings.items())] += 1
    evidence = of_numbers or of_others
    if not evidence:
        return None
    del evidence[()]  # An answer that no format fits is refused later, and says nothing here.

    fits: Counter[Answers] = Counter()
    for pairs, count in evidence.items():
        for answer_format, _ in pairs:
            fits[answer_format] += count
    fitting_all = [name for name in _ANSWER_FORMATS if fits[name] == evidence.total()]
    if likely in fitting_all:
        return likely
    for pairs in evidence:
        choices = {choice for name, choice in pairs if name in fitting_all}
        if len(choices) > 1:
            formats = " or ".join(_ANSWER_FORMATS[name] for name in fitting_all)
            flags = " or ".join(f"--answers {name}" for name in fitting_all)
            raise InputError(
                f"{source}: its answers could be {formats}. Say which with {flags}, or the "
                "corpus's key 'answers'."
            )
    return max(_ANSWER_FORMATS, key=lambda name: fits[name])


def _meanings(question: Question) -> dict[Answers, int]:
    """Returns the choice that the answer names, under each format that fits it."""
    answer = str(question.answer).strip()
    options = [option.strip() for option in question.options]
    meanings: dict[Answers, int] = {}
    letter = re.fullmatch(r"\(?([A-Za-z])[).]?", answer)
    if letter:
        meanings["letters"] = ord(letter[1].upper()) - ord("A")
    elif _is_number(answer):
        meanings["from-0"] = int(float(answer))
        meanings["from-1"] = int(float(answer)) - 1
    if answer not in options:  # A spreadsheet may have written "true" as TRUE.
        answer = answer.casefold()
        options = [option.casefold() for option in options]
    if answer in options:
        meanings["text"] = options.index(answer)
    elif answer in _TRUTHS:
        truth = _TRUTHS[answer]
        said = [_YES_OR_NO.get(option.rstrip(".!")) for option in options]
        if said.count(truth) == 1:
            meanings["text"] = said.index(truth)
        elif len(options) == 2:
            meanings["from-0"] = int(truth)
    return {name: choice for name, choice in meanings.items() if 0 <= choice < len(options)}


def _is_number(answer: object) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,9}(\.0)?", str(answer).strip()))

"""The tasks that have short names, worded as lm-evaluation-harness words them."""

import re
from collections.abc import Callable
from string import ascii_uppercase

from ray_eval.core.errors import InputError
from ray_eval.corpus import fields
from ray_eval.corpus.tasks.questions import Question
from ray_eval.corpus.tasks.templates import Record, by_template, filled
from ray_eval.spec.job import Answers, TaskName, Template

_PIQA = Template(context="Question: {goal}\nAnswer:", choices=("{sol1}", "{sol2}"))
_ARC = Template(
    context="Question: {question}\nAnswer:", choices="{choices.text}", answer="{answerKey}"
)
_HELLASWAG = Template(context="{activity_label}: {ctx_a} ", choices="{endings}")
_MMLU = Template(context="{question}")


def _arc(record: Record) -> Question:
    asked, labels = by_template(record, _ARC), fields.get(record, "choices.label") or []
    # Some questions number their choices from 1, and the rest letter them.
    return asked._replace(answer=labels.index(asked.answer)) if asked.answer in labels else asked


def _hellaswag(record: Record) -> Question:
    def cleaned(text: str) -> str:
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    asked = by_template(record, _HELLASWAG)
    context = asked.contexts[0] + filled("{ctx_b}", record).capitalize()
    return Question([cleaned(context)], list(map(cleaned, asked.endings)), asked.answer)


def _winogrande(record: Record) -> Question:
    before, has_gap, after = filled("{sentence}", record).partition("_")
    if not has_gap:
        raise InputError("its sentence has no _ for the options to fill. Fix it.")
    contexts = [before + filled(f"{{option{n}}}", record) for n in (1, 2)]
    return Question(contexts, [after.strip()], fields.get(record, "answer"))


def _lambada(record: Record) -> Question:
    context, _, word = filled("{text}", record).rpartition(" ")
    return Question([context], [word])


def _mmlu(record: Record) -> Question:
    asked, subject = by_template(record, _MMLU), filled("{subject}", record).replace("_", " ")
    lines = [
        f"{letter}. {one}" for letter, one in zip(ascii_uppercase, asked.endings, strict=False)
    ]
    context = "\n".join([asked.contexts[0].strip(), *lines, "Answer:"])
    intro = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return Question([context], list(ascii_uppercase[: len(lines)]), asked.answer, intro)


KNOWN: dict[TaskName, tuple[Callable[[Record], Question], Answers]] = {
    "hellaswag": (_hellaswag, "from-0"),
    "arc-easy": (_arc, "from-0"),
    "arc-challenge": (_arc, "from-0"),
    "piqa": (lambda record: by_template(record, _PIQA), "from-0"),
    "winogrande": (_winogrande, "from-1"),
    "lambada": (_lambada, "from-0"),
    "mmlu": (_mmlu, "from-0"),
}

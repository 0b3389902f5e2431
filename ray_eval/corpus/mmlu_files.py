"""Supplies what MMLU's original CSV files leave out: their header, and each row's subject."""

import itertools
import re

from ray_eval.corpus import fields
from ray_eval.corpus.pieces import CorpusFile, FileName
from ray_eval.corpus.streams import Lines, Unreadable
from ray_eval.spec.job import Corpus


def subject_in_name(file: CorpusFile, corpus: Corpus) -> str | None:
    """Returns the subject of a file that is named as MMLU's authors name theirs."""
    if corpus.task != "mmlu" or file.format != "csv":
        return None
    named = re.fullmatch("(.+)_(?:test|dev|val)", FileName.parse(file.location.name).stem)
    return named[1] if named else None


def with_header(lines: Lines, file: CorpusFile, corpus: Corpus) -> Lines:
    """Returns the lines after a header, if they are MMLU's and have none."""
    if corpus.task != "mmlu" or file.format != "csv":
        return lines
    first = next((pair for pair in lines if not pair[1].isspace()), None)
    if first is None:
        return lines
    cells = {cell.strip('" \r\n').casefold() for cell in re.split("[,;\t]", first[1])}
    if "choices" in cells or {"question", "a", "b"} <= cells or fields.hold_question(cells):
        return itertools.chain([first], lines)
    if not subject_in_name(file, corpus):
        raise Unreadable(
            "it needs a header, such as question,A,B,C,D,answer,subject. Or name it as MMLU's "
            "authors do, SUBJECT_test.csv, and give it only the first six of those columns.",
            first[0],
        )
    before_answer = re.search(r"([,;\t] ?)[A-D]\s*$", first[1])
    delimiter = before_answer[1] if before_answer else ","
    header = delimiter.join(["question", *"ABCD", "answer"])
    return itertools.chain([(first[0], f"{header}\n"), first], lines)

"""A gate's verdicts as JUnit XML, which CI systems show as checks."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from ray_eval.core.errors import printable
from ray_eval.report.comparisons import check_cells, label, text_needed, title
from ray_eval.store.store import Row, is_sample
from ray_eval.store.views import marks_of


def as_junit(rows: Sequence[Row], errors: Sequence[str]) -> str:
    """A test for each candidate and text. One that is inconclusive has not passed, so it fails."""
    judged = [row for row in rows if row["verdict"]]
    counts = {
        "tests": str(len(judged) + len(errors)),
        "failures": str(sum(row["verdict"] != "pass" for row in judged)),
        "errors": str(len(errors)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="ray-eval gate")
    for row in judged:
        case = ElementTree.SubElement(suite, "testcase", classname=title(row), name=label(row))
        lines = ["  ".join(check_cells(check)) for check in row["checks"]]
        notes = row["notes"] + [f"The verdict rests on a {marks_of(row)}."] * is_sample(row)
        ElementTree.SubElement(case, "system-out").text = "\n".join(lines + notes)
        if (verdict := row["verdict"]) != "pass":
            reasons = [line for line in lines if line.endswith(verdict)]
            reasons += [text_needed(row)] * (verdict == "inconclusive")
            failure = ElementTree.Element("failure", type=verdict, message="; ".join(reasons))
            case.insert(0, failure)
    for error in errors:
        name = error.partition(" failed: ")[0]
        case = ElementTree.SubElement(suite, "testcase", classname="ray-eval gate", name=name)
        ElementTree.SubElement(case, "error", message=error)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text)) + "\n"  # XML forbids them all

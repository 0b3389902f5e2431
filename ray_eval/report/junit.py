"""Writes a gate's verdicts as JUnit XML, which CI systems show as checks."""

import re
from collections.abc import Sequence
from xml.etree import ElementTree

from ray_eval.core.errors import printable
from ray_eval.report.labels import candidate_label, comparison_title, marks_of
from ray_eval.report.verdicts import checks_table, gate_finding
from ray_eval.store.records import Check, Comparison
from ray_eval.store.store import Store


def as_junit(comparisons: Sequence[Comparison], errors: Sequence[str], store: Store) -> str:
    """Makes a test of each candidate and text. An inconclusive one has not passed, so it fails."""
    judged = [comparison for comparison in comparisons if comparison.verdict]
    counts = {
        "tests": str(len(judged) + len(errors)),
        "failures": str(sum(comparison.verdict != "pass" for comparison in judged)),
        "errors": str(len(errors)),
    }
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name="ray-eval gate")
    suite.extend([_test_case(comparison, store) for comparison in judged])
    for error in errors:
        name = error.partition(" failed: ")[0]
        case = ElementTree.SubElement(suite, "testcase", classname="ray-eval gate", name=name)
        ElementTree.SubElement(case, "error", message=error)
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text)) + "\n"  # XML forbids them all


def _test_case(comparison: Comparison, store: Store) -> ElementTree.Element:
    case = ElementTree.Element(
        "testcase", classname=comparison_title(comparison), name=candidate_label(comparison)
    )
    finding = gate_finding(comparison, {}, store)
    if finding.verdict != "pass":
        message = f"{finding.statement} {'; '.join(_lines(comparison.deciding_checks))}"
        ElementTree.SubElement(case, "failure", type=finding.verdict, message=message)
    lines = [*_lines(comparison.checks or ()), *comparison.notes]
    if comparison.is_sample:
        lines.append(f"The verdict rests on a {marks_of(comparison)}.")
    ElementTree.SubElement(case, "system-out").text = "\n".join(lines)
    return case


def _lines(checks: Sequence[Check]) -> list[str]:
    return ["  ".join(map(str, row)) for row in checks_table(checks).rows]

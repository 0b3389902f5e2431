"""Writes a store's page, and checks what it shows."""

import pytest
from typer.testing import CliRunner

import ray_eval
from ray_eval.analysis.compare import Compared
from ray_eval.cli.main import app
from ray_eval.report.findings import comparison_finding
from ray_eval.report.formats import MEASURES
from ray_eval.report.labels import marked
from ray_eval.store.records import ViewedResult
from tests.support.processes import wait_until

_MEASURES = {title: name for name, (title, _) in MEASURES.items()}


def said(out, *words):
    """What a command prints, on one line."""
    ended = CliRunner().invoke(app, [*map(str, words), "--out", str(out)], catch_exceptions=False)
    return " ".join(ended.stdout.split())


def written(out):
    assert said(out, "report").startswith("Wrote")
    return out / "report.html"


def cut_off(page):
    """The texts that reach past the window's edge, or past their own cell."""
    is_cut = (
        "one.getBoundingClientRect().right > innerWidth || one.scrollWidth > one.clientWidth + 1"
    )
    blocks = "main :is(td, th, p, h2, h3, li, label, .card, .scroll), nav"
    return list(filter(None, page.each(blocks, f"({is_cut}) && one.innerText")))


def check_comparison(page, out, a, b, rel=1e-8):
    """The page's view of two results against `ray_eval.compare`, whose row it returns."""
    ids = a["evaluation_id"], b["evaluation_id"]
    (row,) = ray_eval.compare(*ids, out).to_dicts()
    page.open(out / "report.html", view="compare", a=ids[0], b=ids[1])
    names = [marked(ViewedResult.from_row(result)) for result in (a, b)]
    assert page.text(".finding") == comparison_finding(Compared.from_row(row), *names).statement

    def near(value):
        return None if value is None else pytest.approx(value, rel=rel)

    value = (
        "cell.dataset.value ? Number(cell.dataset.value) : cell.innerText.replace('–', '') || null"
    )
    shown = {_MEASURES[title]: ends for title, *ends in page.rows("#overall", value)}
    assert shown == {
        name: [near(row[name + end]) for end in ("", "_low", "_high")]
        for name in MEASURES
        if row.get(name) is not None
    }

    domains = {domain["domain"]: domain for domain in row["domains"]}
    listed = page.rows("#by-domain")
    assert len(listed) == (len(domains) if len(domains) > 1 else 0)
    for name, verdict, size, *cells, _ in listed:
        domain = domains[name]
        measures = ["ppl_ratio"] * bool(row["tokens"]) + ["bpb_delta"]
        assert cells == [_cell(domain, measure) for measure in measures]
        assert (size, verdict != "not told apart") == (f"{domain['bytes']:,}", domain["is_flagged"])

    if row["acc"] is None:
        expected = [one["bits_delta"] for one in row["moved_most"]]
        assert [cells[-1] for cells in page.rows("#moved", value)] == pytest.approx(
            expected, rel=rel
        )
    elif row["flipped"]:
        flips = row["flipped_to_right"], row["flipped_to_wrong"]
        assert page.text("#flipped h3") == "{:,} answers became right, and {:,} wrong".format(
            *flips
        )
    p = row["p_value" if row["acc"] is None else "acc_p_value"]
    if p is not None:
        assert (f"p = {p:#.2g}" if p >= 0.001 else "p < 0.001") in page.text("#overall .note")
    return row


def _cell(row, measure):
    value, low, high = (row[measure + end] for end in ("", "_low", "_high"))
    form = MEASURES[measure][1]
    if value is None:
        return "–"
    return form(value) + ("" if low is None else f"\n{form(low)} to {form(high)}")


def choose(page, name, words):
    """Picks, in the list of that name, the first option that begins with these words."""
    page.evaluate(
        f"""(() => {{
            const list = document.querySelector("select[name={name}]");
            list.value = [...list.options].find((one) => one.text.startsWith({words!r})).value;
            list.dispatchEvent(new Event("change", {{ bubbles: true }}));
        }})()"""
    )
    settle(page)


def settle(page):
    """Until the parts that are unpacked later are drawn too."""
    wait_until(lambda: page.complaints or not page.each("main [aria-busy=true]"))
    page.settle()

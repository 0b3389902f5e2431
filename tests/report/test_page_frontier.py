"""The page's charts of a gate's candidates, and the one that it names."""

import itertools
import math
import re
import zlib
from datetime import UTC, datetime

import polars as pl
import pytest

from ray_eval.store.opening import open_store
from ray_eval.store.schemas import SCHEMAS
from tests.support import tiny
from tests.support.corpora import letters, write_jsonl
from tests.support.pages import cut_off, said, written
from tests.support.stored import add_result
from tests.support.two_models import nudged

MB = 10**6
LIMIT = 0.05
FOLDER = "/mnt/shared/models/quantized/Meta-Llama-3.1-8B-Instruct-"
# The weights' size and KLD, and what each type of cache adds to them.
FILES = {
    "Q8_0": (8540, 0.002),
    "Q5_K_M": (5730, 0.012),
    "Q4_K_M": (4920, 0.03),
    "Q4_0": (4660, 0.07),
}
CACHES = {"f16": (1074, 0), "q8_0": (570, 0.001), "q4_0": (302, 0.02)}
BOX = "one.getBoundingClientRect().toJSON()"
# Firefox counts the halo around a name as part of `BOX`.
OUTLINE = """{
    const [{ x, y, width, height }, { e, f }] = [one.getBBox(), one.getCTM()];
    return new DOMRect(x + e, y + f, width, height).toJSON();
}"""


def candidate(weights, kld, cache=10, **more):
    """Sizes are in MB. The interval reaches a tenth either way."""
    sizes = {"size": weights and weights * MB, "cache_size": cache and cache * MB}
    return sizes | {"kld": kld, "kld_low": kld / 1.1, "kld_high": kld * 1.1} | more


def next_run_id(out):
    return str(len(open_store(str(out), writes=True).keys("runs")))


def add_run(out, results, status, **counts):
    store = open_store(str(out), writes=True)
    run_id = next_run_id(out)
    run = {"run_id": run_id, "host": "h", "status": status, "started_at": datetime.now(UTC)}
    run |= counts
    outcomes = [{"run_id": run_id, "outcome": "scored"} | row for row in results]
    for name, rows in ("runs", [run]), ("outcomes", outcomes):
        store.write_table(name, run_id, [pl.DataFrame(rows, SCHEMAS[name])])


def add_gate(out, corpora, limit=LIMIT, failed=(), is_old=False):
    """Stores what a gate does. `corpora` has each one's candidates by name. Returns the results."""
    store = open_store(str(out), writes=True)
    references, results, verdicts = [], [], set()
    for corpus, candidates in corpora.items():
        text = {"corpus": corpus, "corpus_fingerprint": corpus, "context": 8192}
        references.append(reference := add_result(out, "base", [3, 3.1], revision="base", **text))
        for name, own in candidates.items():
            own_result = {"revision": name.split()[0], "method": name} | own.get("result", {})
            results.append(result := add_result(out, name, [3, 3.2], **text, **own_result))
            row = result | own | {"candidate": name, "is_noise_floor": False, "notes": []}
            row |= {"comparison_id": result["evaluation_id"], "verdict": "inconclusive"}
            row["tokens_needed"] = None
            row["candidate_number"] = zlib.crc32(name.encode())
            row["run_id"] = None if is_old else next_run_id(out)
            row |= {"reference": "base", "reference_id": reference["evaluation_id"]}
            for key in "protocol", "context", "stride", "engine", "dtype":
                row[f"reference_{key}"] = reference[key]
            if own["kld_high"] is not None and own["kld_high"] <= (limit or 1):
                row["verdict"] = "pass"
            elif (own["kld_low"] or 0) > limit:
                row["verdict"] = "fail"
            check = {"value": own["kld"], "low": own["kld_low"], "high": own["kld_high"]}
            check |= {"measure": "kld" if limit else "ppl_ratio", "limit": limit or 1.0}
            row["checks"] = [check | {"domain": None, "verdict": row["verdict"]}]
            verdicts.add(row["verdict"])
            positions = [
                {"context_from": 2**n, "context_to": 2 ** (n + 1)}
                | {key: own[key] and own[key] * growth for key in ("kld", "kld_low", "kld_high")}
                for n, growth in enumerate(own.get("growth", [1, 1, 1]))
            ]
            tables = {"comparison_documents": [], "worst_tokens": []}
            for table, rows in (tables | {"comparison_positions": positions}).items():
                store.write_table(table, row["comparison_id"], [pl.DataFrame(rows, SCHEMAS[table])])
            store.write_comparison(row)
    status = "failed" if failed else "ok" if verdicts == {"pass"} else "gated"
    absent = [{"model": name, "outcome": "failed"} for name in failed]
    scored = {result["model"] for result in results}
    unscored = [{"candidate": name, "size": None} for name in failed if name not in scored]
    counts = {"judged": len(results), "gate_groups": len(corpora), "unscored": unscored}
    add_run(out, [*absent, *references, *results], status, **({} if is_old else counts))
    return [*references, *results]


def crossed(files):
    return {
        f"{FOLDER}{file}.gguf + {cache} cache": candidate(
            weights, kld + added, size, growth=[1, 2, 4] if cache == "q4_0" else [1, 1, 1]
        )
        for file, (weights, kld) in files.items()
        for cache, (size, added) in CACHES.items()
    }


@pytest.fixture(scope="module")
def twelve(tmp_path_factory):
    out = tmp_path_factory.mktemp("twelve")
    add_gate(out, {"c": crossed(FILES)})
    return written(out)


def marks(page):
    """Each mark's classes and place, from left to right."""
    place = "one.transform.baseVal[0].matrix"
    found = page.each(".mark", f"[{place}.e, {place}.f, [...one.classList].slice(1).join(' ')]")
    return sorted(found)


def named(out):
    """The names that the page gives as the smallest to pass, and the number of its charts."""
    html = written(out).read_text()
    names = re.findall(r'class="reason">The smallest candidate that passes.*? is (\S+)\.', html)
    return names, html.count("data-frontier=")


def test_each_candidate_stands_at_its_size_and_kld(page, twelve):
    page.open(twelve)
    xs, ys, styles = zip(*marks(page), strict=True)
    assert list(styles) == [
        "fail",  # Q4_0 with a q4_0 cache: 4,962 MB and 0.09
        "inconclusive",  # Q4_K_M, q4_0: 5,222 and 0.05
        "fail beaten",  # Q4_0, q8_0: 5,230 and 0.071
        "pass chosen",  # Q4_K_M, q8_0: 5,490 and 0.031
        "fail beaten",  # Q4_0, f16: 5,734 and 0.07
        "pass",  # Q4_K_M, f16: 5,994 and 0.03
        "pass beaten",  # Q5_K_M, q4_0: 6,032 and 0.032
        *["pass"] * 2,
        "pass beaten",  # Q8_0, q4_0: 8,842 and 0.022
        *["pass"] * 2,
    ]

    def axis(selector, attribute, number):
        """Places a value as a reader would, from the first and last ticks."""
        ticks = page.each(selector, f"[one.textContent, +one.getAttribute('{attribute}')]")
        (a, start), *_, (b, end) = [(number(t), at) for t, at in ticks if t[0].isdigit()]
        return lambda value: start + (end - start) * math.log(value / a) / math.log(b / a)

    x = axis(".tick.middle", "x", lambda text: float(text.removesuffix(" GB")) * 1e9)
    y = axis(".tick.end", "y", float)
    expected = sorted((c["size"] + c["cache_size"], c["kld"]) for c in crossed(FILES).values())
    assert xs == pytest.approx([x(size) for size, _ in expected], abs=0.01)
    assert ys == pytest.approx([y(kld) for _, kld in expected], abs=0.01)
    assert page.each(".limit", "+one.getAttribute('y1')") == pytest.approx([y(LIMIT)])
    bars = page.each(".mark .interval", "one.getBBox().height")
    assert bars == pytest.approx([y(1 / 1.1) - y(1.1)] * 12, abs=0.1)
    (joined,) = page.each("polyline", "[...one.points].map((point) => point.x)")
    assert joined == pytest.approx([at for at, _, style in marks(page) if "beaten" not in style])
    assert len(set(page.each(".mark .shape", "one.getAttribute('d')"))) == 3


def test_the_page_opens_with_the_file_to_ship_and_the_keyboard_reads_it(page, twelve):
    page.open(twelve)
    name = f"{FOLDER}Q4_K_M.gguf + q8_0 cache"
    assert page.text(".finding").startswith(f"The smallest candidate that passes is {name}.")
    assert page.each(".label.chosen", "one.textContent") == ["Q4_K_M + q8_0 cache"]
    assert [row[0] for row in page.rows("#gates-1") if "smallest" in row[2]] == [name]
    assert page.text("#leaderboard .reason").startswith("On c, none is clearly best.")
    page.tab_to(".scatter")
    page.press(*["ArrowRight"] * 4)
    assert page.text(".choice .readout") == (
        f"{name} 5.49 GB (4.92 GB + 570 MB of KV cache), KLD 0.031 (0.02818 – 0.0341): pass"
    )
    page.point(page.place(".mark.inconclusive .shape"))
    page.settle()
    assert "Q4_K_M.gguf + q4_0 cache 5.222 GB" in page.text(".choice .readout")


def test_kld_by_position_is_read_with_its_intervals(page, twelve):
    page.open(twelve)
    page.tab_to("#gates-2 .plot")
    page.press(*["ArrowRight"] * 3)
    lines = (
        "[one.firstChild.innerText, one.lastChild.innerText, one.querySelector('path').outerHTML]"
    )
    legend = {label: rest for label, *rest in page.each("#gates-2 .legend li", lines)}
    assert legend["Q8_0 + q4_0 cache"][0] == "0.088 (0.08 to 0.0968)"
    assert legend["Q8_0 + f16 cache"][0].startswith("0.002 (")
    assert len({sample for _, sample in legend.values()}) == 12
    colours = {
        (name.split()[0], re.search(r"--series-\d", path)[0]) for name, (_, path) in legend.items()
    }
    assert len(colours) == 4


def check_legible(page, file, width, least):
    page.open(file, width)
    assert cut_off(page) == []
    boxes = page.each(".label", OUTLINE)
    assert len(boxes) >= least
    (area,) = page.each(".scatter", BOX)
    for a in page.each(".scatter text", BOX):
        assert area["left"] - 1 <= a["left"] < a["right"] <= area["right"] + 1
    for a, b in [
        *itertools.combinations(boxes, 2),
        *itertools.product(boxes, page.each(".mark .shape", OUTLINE)),
    ]:
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) <= 1


@pytest.mark.parametrize(("width", "least"), [(1200, 12), (320, 5)])
def test_no_name_covers_another_or_a_mark(page, twelve, width, least):
    check_legible(page, twelve, width, least)


@pytest.mark.long
def test_thirty_candidates_stay_legible(page, tmp_path):
    files = {f"IQ{n}_XS": (3000 + 400 * n, 0.3 / 1.8**n) for n in range(10)}
    add_gate(tmp_path, {"c": crossed(files)})
    check_legible(page, written(tmp_path), 1200, 24)
    assert len(page.each("#gates .legend li")) == 30


def test_what_is_zero_or_unknown_is_shown_as_such_and_names_stay_text(page, tmp_path):
    hostile = "<img/src=x>'\"</p>"
    candidates = {
        hostile: candidate(100, 0.0),
        "vague": candidate(50, 0.01, kld_low=None, kld_high=None),
        "old": candidate(70, 0.02, cache=None),
        "unsized": candidate(None, 0.001),
    }
    add_gate(tmp_path, {"c": candidates}, failed=["broken"])
    page.open(written(tmp_path))
    assert page.text(".finding").startswith(
        "The smallest candidate that passes is old.\nIts weights take 70 MB."
    )
    assert "broken may be a smaller choice, but could not be scored" in page.text(".finding")
    assert sorted(page.each(".label", "one.textContent")) == [hostile, "old", "vague"]
    assert (len(page.each(".mark .interval")), page.each("img")) == (1, [])
    ticks = dict(page.each(".tick", "[one.textContent, +one.getAttribute('y')]"))
    assert ("weights" in ticks, marks(page)[-1][1]) == (True, pytest.approx(ticks["< 1e-5"]))
    assert "without a size or a KLD is not drawn" in page.text("#gates-1")
    assert page.rows("#gates-1")[-1][0] == "unsized"


@pytest.mark.long
def test_a_gate_with_no_limit_on_kld_has_no_line(page, tmp_path):
    add_gate(tmp_path, {"c": {"a": candidate(5, 0.0), "b": candidate(5, 0.0)}}, limit=None)
    page.open(written(tmp_path))
    assert (len(marks(page)), page.each(".limit")) == (2, [])


SMALL, LARGE = candidate(50, 0.03), candidate(90, 0.002)


def test_the_file_to_ship_passes_on_every_corpus(tmp_path):
    code = {"small": candidate(50, 0.2), "large": LARGE}
    results = add_gate(tmp_path, {"prose": {"small": SMALL, "large": LARGE}, "code": code})
    assert named(tmp_path) == (["large"], 2)
    # A plain run of the same models on the easier corpus is no gate.
    add_run(tmp_path, [row for row in results if row["corpus"] == "prose"], "ok")
    assert named(tmp_path) == (["large"], 2)


def test_a_pass_under_an_earlier_limit_is_not_weighed(tmp_path):
    add_gate(tmp_path, {"c": {"small": SMALL, "large": LARGE}})
    add_gate(tmp_path, {"c": {"large": LARGE, "larger": candidate(99, 0.001)}}, limit=0.01)
    assert named(tmp_path) == (["large"], 1)


def test_what_a_later_gate_leaves_of_an_earlier_one_names_nothing(tmp_path):
    code = {"small": candidate(50, 0.2), "large": LARGE}
    add_gate(tmp_path, {"prose": {"small": SMALL, "large": LARGE}, "code": code})
    add_gate(tmp_path, {"code": code}, limit=0.001)
    assert named(tmp_path) == ([], 1)


@pytest.mark.parametrize(("code", "expected"), [({"large": LARGE}, ["large"]), ({}, [])])
def test_a_candidate_unscored_on_one_corpus_is_not_named(tmp_path, code, expected):
    corpora = {"prose": {"small": SMALL, "large": LARGE}, "code": code}
    add_gate(tmp_path, corpora, failed=["small"])
    assert named(tmp_path) == (expected, 1)
    assert (tmp_path / "report.html").read_text().count('"is_chosen": true') == len(expected)


def test_a_gate_of_an_earlier_format_keeps_its_verdicts_and_names_nothing(tmp_path):
    add_gate(tmp_path, {"c": {"small": SMALL, "large": LARGE}}, is_old=True)
    assert named(tmp_path) == ([], 0)
    assert "All against base" in (tmp_path / "report.html").read_text()


@pytest.mark.long
@pytest.mark.parametrize("is_outdated", [True, False])
def test_an_outdated_or_replaced_file_is_not_named(tmp_path, is_outdated):
    small = SMALL | {"result": {"outdated": "a fix"} if is_outdated else {}}
    add_gate(tmp_path, {"c": {"small": small, "large": LARGE}})
    if not is_outdated:
        assert named(tmp_path) == (["small"], 1)
        add_result(tmp_path, "small", [4, 4], revision="quantized again")
    assert named(tmp_path) == ([], 0)


def test_the_page_says_what_the_terminal_said_of_a_real_gate(page, tmp_path):
    for name, by in {"base": 0, "close": 0.002, "far": 0.1}.items():
        model = nudged(tiny.model("llama"), by, seed=3)
        (model.half() if name == "far" else model).save_pretrained(tmp_path / name)
        tiny.byte_tokenizer("eos").save_pretrained(tmp_path / name)
    corpus = write_jsonl(tmp_path / "c.jsonl", [{"text": letters(n)} for n in range(60, 90)])
    line = ["gate", "--reference", tmp_path / "base", "--corpus", corpus, "--noise-floor"]
    line += ["--candidate", tmp_path / "close", tmp_path / "far", "--dtype", "float32"]
    printed = said(tmp_path / "out", *line, "--engine", "torch", "--device", "cpu", "--workers", 1)
    page.open(written(tmp_path / "out"))
    finding = page.text(".finding")
    assert f"passes is {tmp_path / 'close'}." in finding
    assert "".join(finding.split()) in "".join(printed.split())
    assert [style for _, _, style in marks(page)] == ["fail", "pass chosen"]
    assert page.each("#gates-2 .legend button") == ["close", "far"]

"""Compares two stored evaluations, and scores nothing."""

import json
import math
import os
from typing import NamedTuple

import polars as pl

from ray_eval.analysis.answers import flipped, paired_questions
from ray_eval.analysis.gate import notes_on
from ray_eval.analysis.tables import Tables
from ray_eval.core.errors import InputError, suggest
from ray_eval.core.fingerprints import digest
from ray_eval.spec.job import DEFAULT_OUT
from ray_eval.stats.answers import paired_answers
from ray_eval.stats.paired import by_domain, paired_measures
from ray_eval.stats.withholding import is_withheld, withheld
from ray_eval.steps.pairs import described_pair, own_measures
from ray_eval.store.opening import open_store
from ray_eval.store.records import Result
from ray_eval.store.scanning import naming_damage
from ray_eval.store.schemas import COMPARED
from ray_eval.store.store import Row, Store, is_task
from ray_eval.store.views import fullest, with_earlier_text

_SELECTION = ("text_field", "id_field", "domain_field", "max_documents", "corpus_options")
_TEXT = ("corpus_fingerprint", "join", "max_windows")
_CUT = ("protocol", "context", "stride")
_MOVED_MOST = 10
_MOST_UNSHARED = 1e-3  # of the bytes, where a document's first token goes unscored
_FEWEST_SHARED = 30
_EARLIER_TEXT = "This is the corpus's earlier text."
_UNLIKE_TOKENS = (
    "They scored different tokens, so their perplexities are in different units. Only bits per "
    "byte are compared."
)


def compare(a: str, b: str, out: str | os.PathLike[str] = DEFAULT_OUT) -> pl.DataFrame:
    """B against A, each a model's name or an evaluation's id: a row for each text that both scored.

    The columns are those of `comparisons`, with the lists `domains`, `moved_most` and `flipped`.
    Raises `InputError` where the two are not comparable.
    """
    store = open_store(os.fspath(out))
    with naming_damage(store):
        stored = with_earlier_text(
            Tables(store).results.sort("created_at", "evaluation_id").collect()
        )
    of_a, of_b = _find(a, stored), _find(b, stored)
    if a == b and len(of_a) > 1:
        raise _ambiguous(of_a)
    pairs = _matched(of_a, of_b)
    return pl.DataFrame([compare_results(*pair, store) for pair in pairs], COMPARED)


def _find(name: str, stored: pl.DataFrame) -> list[Row]:
    named = fullest(stored.filter(model=name)).to_dicts()
    rows = named or stored.filter(pl.col("evaluation_id").str.starts_with(name or "?")).to_dicts()
    if not rows:
        cure = suggest(name, set(stored["model"])) if len(stored) else "It is empty."
        raise InputError(f"The store has no evaluation or model {name!r}. {cure}")
    rows = list({row["evaluation_id"]: row for row in rows}.values())
    if not named and len(rows) > 1:
        raise _ambiguous(rows)
    return rows


def _matched(of_a: list[Row], of_b: list[Row]) -> list[tuple[Row, Row]]:
    every = [(a, b) for a in of_a for b in of_b]
    alike = [pair for pair in every if not _differences(*pair, _TEXT + _CUT)]
    pairs = alike or [(a, b) for a, b in every if not _obstacles(a, b)]
    if not pairs:
        a, b = min(every, key=lambda pair: len(_obstacles(*pair)))
        least = min(a["context"], b["context"])
        same_context = f", with --context {least}" * (a["context"] != b["context"])
        raise InputError(
            f"{a['model']} and {b['model']} differ in settings: {'; '.join(_obstacles(a, b))}. "
            f"Score both in one job{same_context}."
        )
    for side in 0, 1:
        for pair in pairs:
            if len(rivals := [other[1 - side] for other in pairs if other[side] is pair[side]]) > 1:
                raise _ambiguous(rivals)
    return pairs


def _obstacles(a: Row, b: Row) -> list[str]:
    is_one_model = not _differences(a, b, ("revision", "quantization"))
    if is_one_model:
        return _differences(a, b, _TEXT)
    # Where no document reached either context, each was one window for both.
    is_unreached = a["full_context_share"] == b["full_context_share"] == 0
    return _differences(a, b, _TEXT + (_CUT[:1] if is_unreached else _CUT))


def _differences(a: Row, b: Row, columns: tuple[str, ...]) -> list[str]:
    found = {name: f"{name} {a[name]} and {b[name]}" for name in columns if a[name] != b[name]}
    if found.pop("corpus_fingerprint", None):
        contents = f"the corpus's contents ({a['corpus']} and {b['corpus']})"
        return [*(_differences(a, b, _SELECTION) or [contents]), *found.values()]
    return list(found.values())


def _ambiguous(rows: list[Row]) -> InputError:
    told = "model", "corpus", "protocol", "context", "stride", "engine", "dtype", "engine_options"
    lines = (
        f"\n  {row['evaluation_id']}  {row['created_at']:%Y-%m-%d %H:%M}  "
        + " ".join(str(row[name]) for name in told if row[name] not in (None, "{}"))
        for row in rows
    )
    return InputError(f"Several evaluations match. Give the id of one:{''.join(lines)}")


class Paired(NamedTuple):
    spans: pl.DataFrame
    documents: pl.DataFrame
    has_same_tokens: bool
    share_scored: float


def paired_spans(a: Result, b: Result, store: Store) -> Paired:
    """Raises `InputError` unless the two scored the same text."""
    spans = _side_by_side("spans", a, b, store)
    documents = _side_by_side("documents", a, b, store)
    share = 1.0
    if a.is_sample or b.is_sample:
        weights = _shared_weights(a, b, store)
        spans = spans.join(weights, "document", maintain_order="left")
        documents = documents.join(weights, "document", maintain_order="left")
        share = b.share_scored * int(spans["tokens"].sum()) / b.tokens
    has_same_tokens = _check_same_text(a, b, spans, documents)
    for result in a, b:
        if result.withdrawn:
            raise InputError(
                f"The result of {result.model} is withdrawn: {result.withdrawn}. Run its job again."
            )
        if result.is_withheld and not has_same_tokens:
            raise InputError(
                f"The tokenizer of {result.model} loses text, so it cannot be compared with "
                "another tokenizer. Use text it can represent."
            )
    spans = spans.join(documents.select("document", "domain"), "document", maintain_order="left")
    return Paired(spans, documents, has_same_tokens, share)


def _shared_weights(a: Result, b: Result, store: Store) -> pl.DataFrame:
    """Returns the documents that both scored, each with 1 over the probability of that."""
    samples = [
        store.read_table("samples", result.evaluation_id, ["document", "weight"])
        for result in (a, b)
        if result.is_sample
    ]
    shared = samples[0]
    if len(samples) == 2:
        if a.seed == b.seed:  # a document that the smaller rate draws is drawn by the larger too
            weight = pl.max_horizontal("weight", "weight_right")
        else:
            weight = pl.col("weight") * pl.col("weight_right")
        shared = shared.join(samples[1], "document").select("document", weight=weight)
    if len(shared) < _FEWEST_SHARED:
        raise InputError(
            f"The samples of {a.model} and {b.model} share only {len(shared)} documents. "
            "Score both with one seed."
        )
    return shared


def compare_results(a: Row, b: Row, store: Store) -> Row:
    """A row of `compare`, from two of the index."""
    spans, documents, has_same_tokens, share = paired_spans(
        Result.from_row(a), Result.from_row(b), store
    )
    spans = spans if has_same_tokens else spans.drop("tokens")
    notes = [] if has_same_tokens else [_UNLIKE_TOKENS, *_disagreement(a, b)]
    notes += [_EARLIER_TEXT] * b["is_earlier_text"]
    kept = withheld if is_withheld(a) or is_withheld(b) else dict
    measured = paired_measures(spans)
    if share < 1:
        measured |= {n: value for n, value in own_measures(a, b).items() if n in measured}
    return {
        "comparison_id": digest(["compare", a["evaluation_id"], b["evaluation_id"]])[:16],
        **described_pair(a, b),
        **kept(measured),
        "reference_bytes_per_token": a["bytes"] / a["tokens"],
        "bytes_per_token": b["bytes"] / b["tokens"],
        "is_noise_floor": False,
        "share_scored": share,
        "versions": b["versions"],
        "reference_versions": a["versions"],
        "notes": notes + list(notes_on(a["quantization"], b["quantization"])) + _on_versions(a, b),
        "domains": list(map(kept, by_domain(spans))),
        "moved_most": list(map(kept, _moved_most(documents))),
    } | (_of_task(a, b, documents, store) if is_task(b) else {})


def _of_task(a: Row, b: Row, documents: pl.DataFrame, store: Store) -> Row:
    both = paired_questions(a["evaluation_id"], b["evaluation_id"], documents, store)
    return paired_answers(both) | {"flipped": flipped(both)}


def _side_by_side(table: str, a: Result, b: Result, store: Store) -> pl.DataFrame:
    """Joins their rows. A's columns begin with `reference_`, and a missing sum is 0."""
    keys = ["document", "span"] if table == "spans" else ["document"]
    reference = store.read_table(table, a.evaluation_id)
    reference = reference.rename(lambda name: name if name in keys else f"reference_{name}")
    candidate = store.read_table(table, b.evaluation_id)
    both = candidate.join(reference, keys, how="full", coalesce=True).sort(keys)
    both = both.with_columns(pl.col("^(reference_)?(tokens|bytes|nll)$").fill_null(0))
    names = {"document_id", "domain"} & set(candidate.columns)
    return both.with_columns(pl.coalesce(name, f"reference_{name}") for name in names)


def _check_same_text(a: Result, b: Result, spans: pl.DataFrame, documents: pl.DataFrame) -> bool:
    """Raises unless they scored the same text. Returns whether the tokens are the same too."""
    has_same_tokens = all(spans[n].equals(spans[f"reference_{n}"]) for n in ("tokens", "bytes"))
    if has_same_tokens and (a.protocol, a.context, a.stride) == (b.protocol, b.context, b.stride):
        return True
    # Equal counts do not show that the same tokens were left out, unless hardly any were.
    left_out = documents.select(pl.max_horizontal(pl.col("^.*tokens_left_out$")).max()).item()
    unshared = (documents["bytes"] - documents["reference_bytes"]).abs().sum()
    if left_out > 1 or unshared > _MOST_UNSHARED * a.bytes:
        raise InputError(
            f"{a.model} and {b.model} did not score the same text: one left out "
            f"{a.tokens_left_out:,} tokens, and the other {b.tokens_left_out:,}. Score both "
            "with a protocol that leaves none out, such as sliding, and without max_windows."
        )
    return has_same_tokens


def _moved_most(documents: pl.DataFrame) -> list[Row]:
    """By the bits that they add or save, and so by their part in the whole change."""
    bits = pl.col("nll") / math.log(2), pl.col("reference_nll") / math.log(2)
    moved = documents.with_columns(
        bits_delta=bits[0] - bits[1],
        bpb=bits[0] / pl.col("bytes").replace(0, None),
        reference_bpb=bits[1] / pl.col("reference_bytes").replace(0, None),
    ).filter(pl.col("bits_delta") != 0)
    ordered = moved.sort(pl.col("bits_delta").abs(), descending=True, maintain_order=True)
    return ordered.head(_MOVED_MOST).to_dicts()


def _disagreement(a: Row, b: Row) -> list[str]:
    if None in (a["ppl"], b["ppl"], a["bpb"], b["bpb"]):
        return []
    if (a["ppl"] - b["ppl"]) * (a["bpb"] - b["bpb"]) >= 0:
        return []
    better, other = (a, b) if a["bpb"] < b["bpb"] else (b, a)
    return [
        f"Perplexity and bits per byte disagree: {other['model']} has the lower perplexity only "
        f"because its tokens are shorter. Go by bits per byte, where {better['model']} is lower."
    ]


def _on_versions(a: Row, b: Row) -> list[str]:
    theirs, ours = json.loads(a["versions"]), json.loads(b["versions"])
    unlike = [f"{n} {v} and {ours[n]}" for n, v in theirs.items() if ours.get(n, v) != v]
    return [f"They were scored with different versions: {', '.join(unlike)}."] if unlike else []

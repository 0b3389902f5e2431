"""Which result replaces which, and which are ranked together."""

import json

import numpy as np
import pytest

import ray_eval
from ray_eval.analysis.boards import boards_of
from ray_eval.store.index import indexed_results
from ray_eval.store.opening import open_store
from tests.support.stored import add_result

LOSSES = np.random.default_rng(0).normal(3, 0.5, 20)
FIRST = {"corpus_source": "/a/c", "text_fingerprint": "t", "engine_options": "{}"}
EDITED = {"corpus_fingerprint": "g", "text_fingerprint": "u"}
UPLOAD = "/tmp/ray/session/runtime_resources/working_dir_files/_ray_pkg_{}/source-0/a/c"


def selecting(**options):
    return {"corpus_fingerprint": "g", "corpus_options": json.dumps(options)}


def latest_after(out, older, newer):
    ids = [
        add_result(out, "m", LOSSES + number, **FIRST | columns)["evaluation_id"]
        for number, columns in enumerate([older, newer])
    ]
    return ids, ray_eval.open(out).latest.collect()


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ({}, {}),
        ({}, EDITED),
        ({}, {"corpus_source": "/moved/c"}),
        ({}, {"engine_options": '{"max_num_batched_tokens": 64}'}),
        (selecting(seed=1), {}),
        (
            {"corpus_source": "hf://datasets/a/c@01"},
            EDITED | {"corpus_source": "hf://datasets/a/c@ef"},
        ),
        ({"corpus_source": UPLOAD.format("01")}, EDITED | {"corpus_source": UPLOAD.format("ef")}),
        ({"format": 1, "engine": "vllm"}, {}),
    ],
)
def test_a_newer_version_replaces_a_result(tmp_path, older, newer):
    ids, latest = latest_after(tmp_path, older, newer)
    assert latest["evaluation_id"].to_list() == ids[1:]


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ({}, {"corpus_fingerprint": "g", "max_documents": 5}),
        ({}, selecting(sample=5)),
        ({}, selecting(min_chars=5)),
        (selecting(sample=5, seed=1), selecting(sample=5, seed=2) | {"corpus_fingerprint": "h"}),
        ({}, EDITED | {"corpus_source": "/b/c"}),
        ({}, EDITED | {"text_field": "title"}),
        ({}, {"engine_options": '{"hf_overrides": {"n_layer": 1}}'}),
        ({"format": 1}, selecting(sample=5)),
    ],
)
def test_nothing_else_does(tmp_path, older, newer):
    ids, latest = latest_after(tmp_path, older, newer)
    assert latest["evaluation_id"].to_list() == ids
    assert not latest["is_earlier_text"].any()
    titles = [board.title for board in boards_of(indexed_results(open_store(str(tmp_path))))]
    assert len(set(titles)) == len(titles)


def boards_in(out):
    rows = ray_eval.open(out).leaderboard.collect().partition_by("board")
    return sorted(board.select("model", "context").rows() for board in rows)


def add(out, model, context, is_default, **columns):
    windows = {"context": context, "stride": context // 2, "is_default_context": is_default}
    add_result(out, model, LOSSES + context, **windows | columns)


def test_default_contexts_share_a_board_and_keep_those_of_their_windows(tmp_path):
    add(tmp_path, "short", 8, True)
    add(tmp_path, "long", 16, True)
    assert boards_in(tmp_path) == [[("short", 8), ("long", 16)]]
    add(tmp_path, "long", 8, False)
    add(tmp_path, "long", 12, False)
    assert boards_in(tmp_path) == [
        [("long", 8), ("short", 8)],
        [("long", 12)],
        [("short", 8), ("long", 16)],
    ]


@pytest.mark.parametrize(
    ("short", "long", "count"),
    [
        ({"stride": 4}, {"stride": 4}, 1),
        ({"stride": 2}, {"stride": 4}, 2),
        ({"is_default_context": False}, {}, 2),
        ({"tokens_left_out": 900}, {"tokens_left_out": 500}, 2),
    ],
)
def test_they_share_one_only_if_all_else_is_alike(tmp_path, short, long, count):
    add(tmp_path, "short", 8, True, **short)
    add(tmp_path, "long", 16, True, **long)
    assert len(boards_in(tmp_path)) == count

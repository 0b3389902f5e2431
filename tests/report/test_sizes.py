"""Which candidate a gate names, and which it marks as beaten, from comparisons made by hand."""

import json
from dataclasses import replace

import pytest

from ray_eval.analysis.frontier import frontier
from ray_eval.report.labels import candidate_label, reference_label
from ray_eval.report.sizes import choice_finding
from ray_eval.store.columns import Interval
from ray_eval.store.records import Comparison, Paired, UnscoredCandidate


def compared(name, size, cache, verdict="pass", kld=0.01, **columns):
    settings = {"protocol": "sliding", "engine": "llama-cpp", "dtype": "float32", "context": 8}
    paired = Paired(documents=1, bytes=1, cluster_unit="document", clusters=1, kld=Interval(kld))
    made = Comparison(
        **{"comparison_id": name, "evaluation_id": name, "candidate": name, "corpus": "c"},
        **{"reference": "base", "reference_id": "8", "paired": paired},
        candidate_number=int.from_bytes(name.encode()),
        **{"size": size, "cache_size": cache, "verdict": verdict},
        **settings,
        **{f"reference_{key}": value for key, value in settings.items()},
    )
    return replace(made, **columns)


def cached_as(kind):
    return json.dumps({"cache_type_k": kind, "cache_type_v": kind})


def said(*comparisons, **more):
    return choice_finding(comparisons, **{"asked": {8}} | more).statement


def test_the_cache_can_make_the_larger_file_the_smaller_candidate():
    light, heavy = compared("light", 100, 80), compared("heavy", 150, 20)
    assert said(light, heavy) == (
        "The smallest candidate that passes is heavy. It takes 170 B: 150 B of weights, and 20 B "
        "of KV cache at a context of 8."
    )
    unknown = said(replace(light, cache_size=None), heavy)
    assert "passes is light. Its weights take 100 B. The KV cache is not counted" in unknown


def test_it_must_pass_everywhere_and_is_sized_at_the_longest_context():
    short = [compared("a", 10, 1), compared("b", 20, 4), compared("c", 25, 1)]
    long = [compared("a", 10, 10, "fail"), compared("b", 20, 40), compared("c", 25, 10)]
    long = [replace(one, context=80, reference_context=80, reference_id="80") for one in long]
    assert "on every corpus and protocol is c. It takes 35 B" in said(*short, *long)
    assert said(*short, *long[1:]).endswith("a may be a smaller choice, but could not be scored.")
    assert said(*short, groups=2).startswith("No candidate passes on every corpus and protocol.")


def test_a_candidate_is_one_whichever_engine_takes_each_context():
    short = [compared("a", 10, 1, engine="vllm"), compared("b", 20, 1)]
    long = [replace(one, engine="torch", context=80, reference_id="80") for one in short]
    assert "on every corpus and protocol is a (torch" in said(*short, *long)
    namesake = replace(long[0], candidate_number=3)
    assert "on every corpus and protocol is b (torch" in said(*short, namesake, long[1])


def test_of_one_files_unknown_caches_the_narrowest_that_passes_is_the_smallest():
    outcomes = {"f16": ("pass", 0.01), "q8_0": ("pass", 0.02), "q4_0": ("fail", 0.2)}
    candidates = [
        compared(f"a + {kind} cache", 10, None, *outcome, engine_options=cached_as(kind))
        for kind, outcome in outcomes.items()
    ]
    assert "passes is a + q8_0 cache. Its weights take 10 B." in said(*candidates)
    f16, q8_0, _ = candidates
    undecided = said(f16, replace(q8_0, verdict="inconclusive"))
    assert undecided.endswith("a + q8_0 cache may be a smaller choice, but is inconclusive.")
    assert "smaller choice" not in said(replace(f16, verdict="inconclusive"), q8_0)
    closer = replace(q8_0, paired=replace(q8_0.paired, kld=Interval(0.005)))
    assert [point.is_beaten for point in frontier([f16, closer])] == [False, True]
    recurrent = [replace(one, cache_size=0) for one in candidates]
    assert "passes is a + f16 cache." in said(*recurrent)


def test_a_cache_of_unknown_width_is_not_taken_for_the_larger():
    plain = compared("plain", 10, 5, engine="vllm")
    options = json.dumps({"kv_cache_dtype": "int8_per_token_head"})
    narrow = compared("narrow", 10, None, kld=0.02, engine="vllm", engine_options=options)
    assert said(plain, narrow).endswith("cache) passes too, at an unknown size.")
    assert not any(point.is_beaten for point in frontier([plain, narrow]))


def test_of_two_copies_of_a_file_the_first_in_the_job_is_named():
    first, second = (replace(compared(name, 1, 1), candidate_number=int(name)) for name in "12")
    assert "passes is 1." in said(first, second)
    assert "passes is 1." in said(second, first)


def test_it_says_when_the_context_was_hardly_tried():
    def about(share):
        return said(compared("a", 1, 1, full_context_share=share), compared("b", 2, 1))

    assert about(0.1).endswith("(10%) fill the context, so it may do worse at that length.")
    unasked = [compared(name, 1, 1, full_context_share=0.1) for name in "ab"]
    assert said(*unasked, asked=()).endswith("at a context of 8.")
    assert about(0.5).endswith("at a context of 8.")
    short = [compared(name, 1, 1, kld=0.02, full_context_share=0) for name in "ab"]
    long = [compared(name, 1, 1, corpus="long", full_context_share=1) for name in "ab"]
    assert said(*short, *long).endswith("at a context of 8.")


def test_it_names_the_smaller_candidates_that_are_undecided():
    candidates = [compared(name, size, 1, "inconclusive") for name, size in [("a", 1), ("z", 90)]]
    sizes = {"crashed": 5, "large": 70}
    unscored = [UnscoredCandidate(candidate=name, size=size) for name, size in sizes.items()]
    statement = said(*candidates, compared("b", 50, 1), unscored=unscored)
    assert statement.endswith(
        "a may be a smaller choice, but is inconclusive. crashed may be a smaller choice, but "
        "could not be scored."
    )
    assert said(*candidates, compared("b", 50, 1, "fail"), unscored=unscored) == (
        "No candidate passes. a and z are inconclusive. crashed and large could not be scored."
    )


def test_no_size_names_no_smallest_and_one_candidate_is_no_choice():
    assert "smallest candidate" not in said(compared("a", None, 1), compared("b", None, 1))
    assert "a passes too, at an unknown size" in said(compared("a", None, 1), compared("b", 5, 1))
    floor = compared("base", 1, 1, None, is_noise_floor=True)
    assert choice_finding([compared("a", 5, 1), floor]) is None


@pytest.mark.parametrize(("cache", "beaten"), [(0, ["twin", "worse"]), (None, ["worse"])])
def test_a_candidate_is_beaten_on_both_or_not_at_all(cache, beaten):
    sides = {"small": (1, 0.5), "good": (2, 0.1), "twin": (2, 0.2), "worse": (3, 0.15)}
    sides |= {"best": (4, 0.01), "unsized": (None, 0.9)}
    group = [compared(name, size, cache, kld=kld) for name, (size, kld) in sides.items()]
    points = frontier(group[::-1])
    assert [point.comparison.candidate for point in points] == list(sides)
    assert [point.comparison.candidate for point in points if point.is_beaten] == beaten


def test_labels_name_the_cache_and_no_dtype_of_llama_cpp():
    one = compared("a", 1, 1, engine_options=cached_as("q8_0"), quantization="gguf")
    on_torch = replace(one, reference_engine="torch", reference_dtype="bfloat16")
    assert candidate_label(on_torch) == "a (llama-cpp, q8_0 cache)"
    assert candidate_label(replace(one, candidate="a + q8_0 cache")) == "a + q8_0 cache"
    keys_only = replace(one, reference_engine_options='{"cache_type_k": "q4_0"}')
    assert reference_label(keys_only) == "base (q4_0 K and f16 V cache)"

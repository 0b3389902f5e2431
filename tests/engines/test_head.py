"""The tiled head: in float32, split over ranks, and never waiting for its device."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

from ray_eval.core.errors import is_out_of_memory
from ray_eval.engines import head as heads
from ray_eval.engines.base import Window
from ray_eval.engines.head import Head, target_logprobs
from ray_eval.engines.prefixes import in_order
from ray_eval.engines.vllm.rows import after_cache, rows_before_targets, whole
from ray_eval.measures.confidence import tempering
from ray_eval.measures.divergence import kld

ROWS, WIDTH = 23, 16


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    monkeypatch.setattr(heads, "_CPU_TILE", (ROWS, 7))
    torch.manual_seed(0)


def random_head(vocabulary, **where):
    weight, bias = torch.randn(vocabulary, WIDTH, **where), torch.randn(vocabulary, **where)
    return Head(weight, bias, 1.5, 20.0), torch.randn(ROWS, WIDTH, **where)


def whole_logits(head, states):
    plain = torch.nn.functional.linear(states.double(), head.weight.double(), head.bias.double())
    return 20 * torch.tanh(1.5 * plain / 20)


def on_ranks(head, ranks, work):
    """As vLLM splits a vocabulary: padded to 64, in equal parts of which some may be empty."""
    barrier, offered = threading.Barrier(ranks, timeout=60), [None] * ranks
    size = -(-head.vocabulary // 64) * 64 // ranks

    def gather(rank, tensor):
        offered[rank] = tensor
        barrier.wait()
        stacked = torch.stack(offered)
        barrier.wait()
        return stacked

    parts = [head.part(n * size, (n + 1) * size, partial(gather, n)) for n in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(work, parts))


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_each_rank_ends_with_the_whole_distributions_measures(ranks):
    (head, states), targets = random_head(70), torch.randint(70, (ROWS,))
    logits, reducer = whole_logits(head, states), partial(tempering._reduce, [0.5, 2.0])
    plain, *tempered = (torch.distributions.Categorical(logits=logits / t) for t in (1, 0.5, 2))
    columns = [plain.log_prob(targets), logits.argmax(1)]
    columns += [-odds.log_prob(targets) for odds in tempered] + [o.entropy() for o in tempered]
    for rows in on_ranks(head, ranks, lambda part: part.reduce(states, targets, reducer)):
        assert rows.numpy() == pytest.approx(torch.stack(columns, 1).numpy(), abs=2e-5)


@pytest.mark.parametrize("ranks", [1, 2, 8])
@pytest.mark.parametrize("sizes", [(70, 70), (70, 200), (200, 70), (130, 128)])
def test_kld_over_ranks_with_either_vocabulary_padded(ranks, sizes):
    (p, theirs), (q, ours) = map(random_head, sizes)
    targets, logits = torch.randint(70, (ROWS,)), (whole_logits(p, theirs), whole_logits(q, ours))
    of_p, of_q = (one[:, : min(sizes)].log_softmax(1) for one in logits)
    expected = {
        "kld": (of_p.exp() * (of_p - of_q)).sum(1),
        "top": of_q.argmax(1),
        "reference_top": of_p.argmax(1),
        "reference_confidence": of_p.exp().amax(1),
        "logprob": logits[1].log_softmax(1)[range(ROWS), targets],
        "reference_logprob": logits[0].log_softmax(1)[range(ROWS), targets],
    }

    def compare(part):
        return kld.compare(kld.part_beside(part, p), theirs, part, ours, targets)

    for found in on_ranks(q, ranks, compare):
        for name, values in expected.items():
            assert found[name].numpy() == pytest.approx(values.numpy(), abs=2e-5), name


def test_a_rank_that_runs_out_of_memory_alone_takes_the_others_with_it():
    def work(part):
        with pytest.raises((RuntimeError, MemoryError)) as failure:
            part.on_all_ranks_or_none(lambda: np.empty(2**60 * bool(part.first), np.uint8))
        return is_out_of_memory(failure.value)

    assert on_ranks(random_head(70)[0], 2, work) == [True, True]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_are_not_rounded_to_the_models_dtype(dtype):
    (head, states), targets = random_head(70, dtype=dtype), torch.randint(70, (ROWS,))
    expected = whole_logits(head, states).log_softmax(1)[range(ROWS), targets]
    found = head.reduce(states, targets, target_logprobs)
    assert found.numpy() == pytest.approx(expected.numpy(), abs=2e-5)


def window_of(*ids):
    return Window(np.array(ids), np.arange(len(ids)) > 1)


def test_no_value_is_fetched_from_the_device():
    """The meta device has no values, so whatever would make the host wait raises there."""
    (head, states), (other, _) = (random_head(size, device="meta") for size in (9000, 9100))
    targets = torch.zeros(ROWS, dtype=torch.long, device="meta")
    assert head.reduce(states, targets, target_logprobs).shape == (ROWS,)
    assert head.reduce(states, targets, partial(tempering._reduce, [2.0])).shape == (ROWS, 4)
    assert kld.compare(other, states, head, states, targets)["kld"].shape == (ROWS,)
    assert rows_before_targets(targets, targets, whole([window_of(1, 2, 3, 4)]))[0].shape == (2,)


def test_windows_are_found_by_their_ids_in_any_order_and_only_in_one_piece():
    windows = [window_of(5, 6, 7, 9), window_of(5, 6, 8), window_of(6, 5, 7, 1)]

    def found(ids, positions):
        rows, is_found = rows_before_targets(
            torch.tensor(ids), torch.tensor(positions), whole(windows)
        )
        return rows.tolist() if is_found.all() else None

    assert found([6, 5, 7, 5, 6, 5, 6, 7], [0, 1, 2, 0, 1, 0, 1, 2]) == [6, 7, 4, 1, 2]
    assert found([6, 5, 5, 6, 7, 5, 6, 7], [0, 1, 0, 1, 2, 0, 1, 2]) is None
    assert found([5, 6, 7, 5, 6], [0, 1, 2, 0, 1]) is None


def test_rows_after_a_cached_prefix_are_taken_only_where_they_can_be_told_apart():
    endings = [1, 2, 3, 7, 9], [1, 2, 3, 8, 9], [4, 5, 3, 6, 9], [4, 5, 3, 8, 9], [4, 5, 3, 9]
    tree = in_order([window_of(*ids) for ids in endings])
    assert [branch.number for branch in tree] == [0, 1, 4, 2, 3]
    ids, positions = [1, 2, 3, 7, 3, 8, 4, 5, 3, 6, 8], [0, 1, 2, 3, 2, 3, 0, 1, 2, 3, 3]
    wanted = after_cache(tree, [0, 2, 0, 3])
    rows, is_found = rows_before_targets(torch.tensor(ids), torch.tensor(positions), wanted)
    # The last run is one 8 at position 3, which the second has too.
    assert rows.where(is_found, -1).tolist() == [1, 2, 3, 1, 4, 5, 7, 8, 7, 8, 9, 7, 8, -1]

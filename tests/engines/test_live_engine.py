"""On a training loop's module, a question's prompt is fed once for all its choices."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model

from ray_eval.engines.base import Window, score_sharing
from ray_eval.engines.live.borrowing import borrowed
from ray_eval.engines.live.engine import LiveEngine
from ray_eval.engines.live.ranks import Ranks
from tests.support import reference, tiny
from tests.support.architectures import ARCHITECTURES
from tests.support.prefixes import LIMIT, questions

WINDOWS = questions(shots=20)


def model_of(architecture):
    settings = ARCHITECTURES.get(architecture, {}) | {"max_position_embeddings": LIMIT}
    return tiny.model(architecture, **settings)


def score(model, embeddings):
    """Returns the losses, and the tokens fed as a share of those in the windows."""
    given = [Window(np.array(ids), np.arange(len(ids)) >= len(ids) - n) for ids, n in WINDOWS]
    fed = []
    with borrowed(model) as module:
        engine = LiveEngine(module, Ranks(), LIMIT + 1, 255, None)
        score_sharing(engine, given)  # The trial of a row this long is not counted.
        with embeddings.register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel())):
            scores = score_sharing(engine, given)
    losses = -np.concatenate([of_window["logprob"] for of_window in scores])
    return losses, sum(fed) / sum(len(ids) - 1 for ids, _ in WINDOWS)


def check(model, shares):
    expected = reference.losses(model.eval(), WINDOWS)
    losses, fed = score(model.train(), model.get_input_embeddings())
    assert losses == pytest.approx(expected, rel=1e-4, abs=1e-3)
    assert fed < 0.3 if shares else fed >= 1


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, "bloom"])
def test_prefixes_are_shared_wherever_a_mask_can_do_it(architecture):
    check(model_of(architecture), architecture not in ("mamba", "mistral", "bloom", "phi3"))


@pytest.mark.parametrize(
    ("config", "shares"),
    [
        (LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False), True),
        (LoraConfig(target_modules=["lm_head"], init_lora_weights=False), True),
        (PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), False),
    ],
)
def test_adapters_count(config, shares):
    check(get_peft_model(model_of("llama"), config), shares)


def test_an_adapter_that_waits_for_its_invocation_gets_whole_windows():
    """Activated LoRA acts from the last invocation in a row, which no random sample has."""
    ids, targets = WINDOWS[0]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        init_lora_weights=False,
        alora_invocation_tokens=list(ids[-targets - 3 : -targets]),
    )
    check(get_peft_model(model_of("llama"), config), shares=False)


def test_a_module_may_keep_anything_as_its_peft_config():
    model = model_of("llama")
    model.peft_config = None
    check(model, shares=True)


def test_prefixes_are_shared_under_autocast():
    model = model_of("llama")
    expected = reference.losses(model, WINDOWS)
    with torch.autocast("cpu", torch.bfloat16):
        losses, fed = score(model, model.get_input_embeddings())
    assert losses.sum() == pytest.approx(sum(expected), rel=0.01)
    assert fed < 0.3


def test_flash_attention_is_never_given_the_mask(monkeypatch):
    from transformers import AttentionInterface

    masks = []
    sdpa = AttentionInterface()["sdpa"]

    def flash(module, query, key, value, mask, **settings):
        masks.append(mask)
        return sdpa(module, query, key, value, None, **settings)

    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", flash)
    model = model_of("llama")
    model.config._attn_implementation = "flash_attention_2"
    check(model, shares=False)
    assert set(masks) == {None}


def test_a_plain_module_takes_no_mask_and_is_fed_whole_windows():
    table = torch.nn.Embedding(256, 256)
    logprobs = table.weight.detach().log_softmax(1)
    expected = [-logprobs[ids[-n - 1 : -1], ids[-n:]] for ids, n in WINDOWS]
    losses, fed = score(table, table)
    assert losses == pytest.approx(torch.cat(expected).numpy(), abs=1e-5)
    assert fed >= 1

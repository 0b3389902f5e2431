"""cuDNN's attention plans anew for each shape, so it is off while models score."""

import pytest
import torch

import ray_eval
from tests.support import tiny
from tests.support.training import CORPUS, PROTOCOL, QUIZ

TOKENIZER = tiny.byte_tokenizer("eos")
CORPORA = [CORPUS, {"source": QUIZ, "name": "quiz"}]


@pytest.fixture
def shapes():
    """The shapes that were fed, by whether cuDNN's attention was allowed."""
    found = {True: set(), False: set()}

    def note(layer, inputs):
        if isinstance(layer, torch.nn.Embedding):
            found[torch.backends.cuda.cudnn_sdp_enabled()].add(inputs[0].shape)

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield found
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_in_a_job(shapes, tmp_path, llama):
    module = {"factory": lambda: torch.nn.Embedding(258, 258), "tokenizer": llama, "name": "own"}
    job = {"models": [llama, module], "corpora": CORPORA, "protocols": PROTOCOL, "out": tmp_path}
    ray_eval.run(job | {"engine": "torch", "executor": "local", "confidence": True})
    assert shapes[False]
    assert not shapes[True]


def test_in_an_evaluator(shapes):
    ray_eval.Evaluator(CORPORA, TOKENIZER, PROTOCOL)(tiny.model("llama"))
    assert shapes[False]
    assert len(shapes[True]) <= 1  # the sample that it checks the model on, at every call

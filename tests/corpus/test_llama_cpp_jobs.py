"""Whole jobs whose text llama.cpp tokenizes, against the same model in Transformers' format."""

import shutil

import numpy as np
import psutil
import pytest
from polars.testing import assert_frame_equal
from transformers import AutoTokenizer

import ray_eval
from tests.support import chat_templates, gguf_models, gguf_vocabularies, runs, tasks, tiny
from tests.support.chat_templates import assistant, user
from tests.support.corpora import write_jsonl
from tests.support.gguf_models import EXACT

TEXTS = [{"text": f"ab é{'語' * n} <s>𝄞\0 cab {n}" * 3} for n in range(8)]
CORPORA = {
    "texts": (TEXTS, {}),
    "chats": (
        [
            {"messages": [user("ab é"), assistant(f"語 {n}"), user("c"), assistant("ab")]}
            for n in "12"
        ],
        {"messages_field": "messages"},
    ),
    "completions": (
        [{"prompt": "é a", "text": f"b 語{n}"} for n in "12"],
        {"prompt_field": "prompt", "completion_field": "text"},
    ),
    "ids": ([{"ids": [97, 256, 0xC3, 0xA9, n]} for n in (98, 99)], {"tokens_field": "ids"}),
    "quiz": (tasks.quiz(4), {"task": {"answer": "{answer}"}}),
}
COLUMNS = ["corpus", "document", "position", "token_id", "bytes"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tokenizer = tiny.byte_tokenizer("adds-bos", merges=[("a", "b")])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}" + chat_templates.CHATML
    model = gguf_models.model(vocab_size=len(tokenizer))
    model.save_pretrained(folder / "original")
    tokenizer.save_pretrained(folder / "original")
    file = gguf_models.write(model, folder / "file.gguf", tokenizer=tokenizer)
    return [
        {"source": folder / "original", "name": "original", "engine": "torch"},
        {"source": file, "name": "file", "engine": "llama-cpp", "engine_options": EXACT},
    ]


def tokens_of(out, model):
    opened = ray_eval.open(out)
    names = opened.results.filter(model=model).select("evaluation_id", "corpus")
    tokens = opened.tokens.join(names, "evaluation_id").collect()
    return tokens.sort("corpus", "document", "position")


def test_every_kind_of_corpus_is_read_as_the_original_reads_it(models, tmp_path):
    corpora = [
        {"source": write_jsonl(tmp_path / f"{name}.jsonl", records), "name": name, **keys}
        for name, (records, keys) in CORPORA.items()
    ]
    job = runs.job_in(tmp_path, TEXTS) | {"models": models, "corpora": corpora}
    before = psutil.Process().children()
    results = ray_eval.run(job)
    assert psutil.Process().children() == before

    assert results["tokenizer_fingerprint"].n_unique() == 2
    expected, found = (tokens_of(job["out"], name) for name in ("original", "file"))
    assert set(found["corpus"]) >= CORPORA.keys() - {"quiz"}
    assert_frame_equal(found.select(COLUMNS), expected.select(COLUMNS))
    expected, found = (results.filter(model=n).sort("corpus") for n in ("original", "file"))
    np.testing.assert_allclose(found["bpb"], expected["bpb"], rtol=1e-4)
    changes = ray_eval.compare("original", "file", job["out"])
    assert changes["ppl_ratio"].to_list() == pytest.approx([1] * len(CORPORA), abs=1e-4)


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.long)])
def test_a_gate_may_have_a_file_on_one_side_only(models, tmp_path, order):
    folder = shutil.copytree(models[0]["source"], tmp_path / "original")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<image>"], special_tokens=True)  # It has no row, as in Gemma 3 1B.
    tokenizer.save_pretrained(folder)
    sides = [models[0] | {"source": folder}, models[1]]
    tables = runs.compared(runs.job_in(tmp_path, TEXTS), *sides[::order])
    assert tables["row"]["kld"] < 1e-5
    assert len(tables["worst_tokens"])


@pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.long)])
def test_a_candidate_reads_as_its_reference_where_the_libraries_differ(tmp_path, order):
    tokenizer = tiny.byte_tokenizer("adds-bos", merges=[("1", "2")])  # llama.cpp splits digits
    model = gguf_models.model()
    model.save_pretrained(tmp_path / "original")
    tokenizer.save_pretrained(tmp_path / "original")
    file = gguf_models.write(model, tmp_path / "file.gguf", tokenizer=tokenizer)
    sides = [
        {"source": tmp_path / "original"},
        {"source": file, "engine": "llama-cpp", "engine_options": EXACT},
    ][::order]
    job = runs.job_in(tmp_path, [{"text": "12 xy"}] * 2)
    as_reference, as_candidate = [8, 10][::order]

    row = runs.compared(job, *sides)["row"]
    assert (row["tokens"], row["kld"] < 1e-5) == (as_reference, True)
    assert ray_eval.run(job | {"models": sides[1]})["tokens"].to_list() == [as_candidate]
    # The candidate has two results now, and the one on the same tokens gives a ratio.
    compared = ray_eval.compare(*(str(side["source"]) for side in sides), job["out"])
    assert compared["ppl_ratio"].item() == pytest.approx(1, abs=1e-4)

    job = runs.job_in(tmp_path, [{"text": "12 xy"}] * 3)
    with pytest.raises(ray_eval.InputError, match="tokenizers differ in 6 of this text's"):
        runs.compared(job, *sides)


def test_a_file_with_another_chat_template_is_refused_however_long_the_chats(tmp_path):
    model = gguf_models.model()
    tokenizer = tiny.byte_tokenizer("adds-bos", merges=[("a", "b")])
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}"
    model.save_pretrained(tmp_path / "original")
    tokenizer.save_pretrained(tmp_path / "original")
    of_system = "{{ ';' if m.role == 'system' else '.' }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("}}.", "}}" + of_system)
    file = gguf_models.write(model, tmp_path / "file.gguf", tokenizer=tokenizer)
    chat = [{"role": role, "content": "x" * 2000} for role in ("system", "user", "assistant")]
    job = runs.job_in(tmp_path, [{"messages": chat}])
    with pytest.raises(ray_eval.InputError, match="their chat templates differ"):
        runs.compared(job, tmp_path / "original", {"source": file, "engine": "llama-cpp"})


@pytest.mark.long
def test_a_template_that_is_written_otherwise_and_renders_alike_is_accepted(tmp_path):
    model = gguf_models.model()
    tokenizer = tiny.byte_tokenizer("adds-bos", merges=[("1", "2")])  # llama.cpp splits digits
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}.{% endfor %}"
    model.save_pretrained(tmp_path / "original")
    tokenizer.save_pretrained(tmp_path / "original")
    tokenizer.chat_template += "{# a comment #}"
    file = gguf_models.write(model, tmp_path / "file.gguf", tokenizer=tokenizer)
    chat = [{"role": "user", "content": "12"}, {"role": "assistant", "content": "xy"}]
    job = runs.job_in(tmp_path, [{"messages": chat}])
    candidate = {"source": file, "engine": "llama-cpp", "engine_options": EXACT}
    assert runs.compared(job, tmp_path / "original", candidate)["row"]["kld"] < 1e-5


def test_an_abort_on_a_text_fails_that_model_alone(models, tmp_path):
    without_bytes = gguf_vocabularies.write(
        tmp_path / "broken.gguf",
        gguf_vocabularies.sentencepiece(has_bytes=False),
        gguf_vocabularies.describe_sentencepiece,
        token_list=["<unk>", "<s>", "</s>", "<1>", "<2>", "<3>", *"▁acst", *"12345678"],
    )
    broken = models[1] | {"name": "broken", "tokenizer": without_bytes}
    job = runs.job_in(tmp_path, TEXTS) | {"models": [broken, models[1]]}
    with pytest.raises(ray_eval.EvaluationError, match="could not be tokenized") as raised:
        ray_eval.run(job)
    assert raised.match("llama.cpp's tokenizer aborted")
    assert raised.value.results["model"].to_list() == ["file"]

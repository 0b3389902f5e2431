"""Jobs that are refused, and what makes two evaluations the same. Nothing here starts Ray."""

import json
import os
import shutil
import time

import pytest

from ray_eval import Corpus, InputError, Job, Model, Protocol
from ray_eval.core import fingerprints
from ray_eval.spec.job_file import make_job, read_job
from tests.conftest import REPOSITORY
from tests.support import tiny
from tests.support.corpora import write_jsonl
from tests.support.finding import expand


@pytest.fixture
def corpus(tmp_path):
    return write_jsonl(tmp_path / "corpus.jsonl", [{"text": "one", "body": "two"}])


@pytest.fixture
def identify(llama, corpus):
    def identify(model=(), text=(), protocol=(), **job):
        given = {
            "models": [{"source": llama, **dict(model)}],
            "corpora": [{"source": corpus, **dict(text)}],
            "protocols": [dict(protocol)],
        }
        (evaluation,) = expand(make_job(given | {"engine": "vllm", "dtype": "float32"} | job))[0]
        return evaluation.id

    return identify


def test_a_file_and_objects_describe_the_same_job(tmp_path, llama):
    shutil.copytree(llama, tmp_path / "tiny")
    text = "\ufeffmodels: [tiny, org/name@v1]\r\ncorpora: c.txt\r\nprotocols: [hf]\r\nout: ~/o\r\n"
    (tmp_path / "job.yaml").write_bytes(text.encode())
    assert read_job(tmp_path / "job.yaml") == Job(
        models=[
            Model(source=tmp_path / "tiny", name="tiny"),
            Model(source="org/name@v1", name="org/name@v1"),
        ],
        corpora=[Corpus(source=tmp_path / "c.txt")],
        protocols=[Protocol(name="hf")],
        out=f"{os.environ['HOME']}/o",
        name="job",
    )


@pytest.mark.parametrize("name", ["demo", "protocols", "contexts"])
def test_shipped_jobs_are_sound(name):
    assert expand(read_job(REPOSITORY / "jobs" / f"{name}.yaml"))[0]


def test_numbers_aliases_and_paths_mean_what_they_seem_to(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "models:\n"
        "  {source: m, revision: 2025-01-01, engine_options: {hf_overrides: {rope_theta: 1e6}}}\n"
        "corpora:\n"
        "- &first {source: ~/c, max_documents: 1e3, sample: 1_000, exclude_ids: [007, 7]}\n"
        "- {<<: *first, source: ../d, exclude_ids: ids.txt}\n"
    )
    job = read_job(tmp_path / "job.yaml")
    assert job.models[0].revision == "2025-01-01"
    assert job.models[0].engine_options == {"hf_overrides": {"rope_theta": 10**6}}
    assert [(c.source, c.max_documents, c.sample, c.exclude_ids) for c in job.corpora] == [
        (f"{os.environ['HOME']}/c", 1000, 1000, ("007", "7")),
        (f"{tmp_path}/../d", 1000, 1000, f"{tmp_path}/ids.txt"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2_000_001, "2 MB"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases",
        ),
        (f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 300}]", "aliases"),
        ("a: &a [*a]", "refers to itself"),
        ("[" * 10_000, "nest over 50 deep"),
        (f"models: [{'m, ' * 400}]\ncorpora: [{'c, ' * 400}]", "160,000 evaluations"),
    ],
    ids=lambda value: value[:20],
)
def test_a_job_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_job(tmp_path / "job.yaml")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("modles: [m]", "line 3: unknown key 'modles'. Did you mean 'models'?"),
        (
            "protocols:\n- name: hf\n  strid: 4",
            "line 5: protocols[0]: unknown key 'strid'. Did you",
        ),
        ("protocols: [lmeval]", "unknown protocol 'lmeval'. Did you mean 'lm-eval'?"),
        ("protocols: [{context: 8, stride: 8}]", "Use a stride of at most 7"),
        ("protocols: [{name: hf, context: 8, stride: 9}]", "Use a stride of at most 8"),
        ("protocols: [{name: gptq, stride: 4}]", "gptq has no stride"),
        ("protocols: []", "line 3: protocols: expected one or more"),
        ("workers: yes", "line 3: workers: Input should be a valid integer"),
        ("workers: 010", "line 3: workers: Input should be a valid integer"),
        ("workers: 1.5e0", "line 3: workers: Input should be a valid integer"),
        ("engine: sglang", "'auto', 'vllm', 'llama-cpp', 'torch' or 'server'"),
        ("models: [n]", "line 3: the key 'models' is given twice"),
        ("protocols:\n\t- hf", "Indent with spaces"),
    ],
)
def test_a_bad_job_file_gets_its_line_and_a_cure(tmp_path, lines, message):
    (tmp_path / "job.yaml").write_text(f"models: [m]\ncorpora: [c]\n{lines}\n")
    with pytest.raises(InputError, match=r"job\.yaml, line") as refusal:
        read_job(tmp_path / "job.yaml")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"protocol": {"context": 33}}, "Use a context of at most 32"),
        ({"protocol": {"stride": 32}}, "Use a stride of at most 31"),
        ({"text": {"source": "absent.jsonl"}}, "no such corpus file"),
        ({"text": {"encoding": "ansi-ish"}}, "unknown encoding"),
        ({"text": {"sample": 1, "sample_per_domain": 1}}, "cannot be combined"),
        ({"text": {"sample_per_domain": 1}}, "needs domains"),
        ({"text": {"document_per": "line"}}, "holds records"),
        ({"text": {"exclude_ids": "absent.txt"}}, "no such file of ids"),
        (
            {"text": {"prompt_field": "text", "completion_field": "body"}, "protocols": "hf"},
            "hf would concatenate them",
        ),
        ({"model": {"source": "./absent"}}, "is not a folder"),
        ({"model": {"source": "a/b/c"}}, "neither a folder nor a model"),
        ({"model": {"revision": "main"}}, "has no revisions"),
        ({"model": {"engine_options": {"speculative_config": {}}}}, "speculative decoding"),
        ({"model": {"engine_options": {"tensor_parallel_size": 0}}}, "1 or more"),
        ({"model": {"engine_options": {"quantization": "fp8"}}, "engine": "torch"}, "use vLLM"),
        ({"model": {"engine_options": {"hf_override": {}}}, "engine": "torch"}, "Did you mean"),
    ],
)
def test_what_cannot_work_is_refused(identify, change, message):
    with pytest.raises(InputError, match=message):
        identify(**change)


@pytest.mark.parametrize(
    "change",
    [
        {"model": {"engine_options": {"hf_token": "hush"}}},
        {"text": {"source": "s3://me:hush@bucket/c.txt"}},
    ],
)
def test_a_secret_is_refused_and_not_repeated(identify, change):
    with pytest.raises(InputError) as refusal:
        identify(**change)
    assert "hush" not in str(refusal.value)


def test_a_folder_without_a_tokenizer_needs_one_named(identify, tmp_path, llama):
    tiny.model("llama").save_pretrained(tmp_path / "bare")
    with pytest.raises(InputError, match="holds no tokenizer"):
        identify({"source": tmp_path / "bare"})
    assert identify({"source": tmp_path / "bare", "tokenizer": llama}) == identify()


@pytest.mark.parametrize(
    ("limit", "protocol", "settled"),
    [
        (32, "sliding", (32, 16)),
        (9000, "hf", (2048, 1024)),
        (9000, "llama-cpp", (512, None)),
        (None, "gptq", (2048, None)),
    ],
)
def test_default_context_and_stride(tmp_path, corpus, limit, protocol, settled):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"n_positions": limit}}))
    (tmp_path / "tokenizer.json").touch()
    (evaluation,) = expand(Job(models=tmp_path, corpora=corpus, protocols=protocol))[0]
    assert (evaluation.windowing.context, evaluation.windowing.stride) == settled


def test_whatever_can_change_the_answer_changes_the_id(identify, gpt2):
    changes = [
        {},
        {"engine": "torch"},
        {"dtype": "bfloat16"},
        {"model": {"source": gpt2}},
        {"model": {"tokenizer": gpt2}},
        {"model": {"engine_options": {"kv_cache_dtype": "fp8"}}},
        {"model": {"engine_options": {"hf_overrides": {"rope_theta": 5}}}},
        {"model": {"engine_options": {"quantization": "fp8"}}},
        {"model": {"engine_options": {"an_option_of_next_year": 1}}},
        {"text": {"text_field": "body"}},
        {"text": {"prompt_field": "text", "completion_field": "body"}},
        {"text": {"encoding": "cp1252"}},
        {"text": {"domain_from": "file"}},
        {"text": {"min_chars": 2}},
        {"text": {"exclude_ids": [1]}},
        {"text": {"exclude_ids": [2]}},
        {"text": {"sample": 1}},
        {"text": {"sample": 1, "seed": 1}},
        {"text": {"id_field": "body"}},
        {"text": {"domain_field": "body"}},
        {"text": {"max_documents": 1}},
        {"protocol": {"name": "hf"}},
        {"protocol": {"context": 30, "stride": 16}},
        {"protocol": {"stride": 3}},
        {"protocol": {"max_windows": 3}},
    ]
    assert len({identify(**change) for change in changes}) == len(changes)


def test_names_paths_and_batch_sizes_do_not(identify, tmp_path, llama, corpus):
    copy = shutil.copytree(llama, tmp_path / "copy")
    (copy / "optimizer.pt").write_text("a trainer's state")
    neutral = {
        "max_num_batched_tokens": 64,
        "gpu_memory_utilization": 0.5,
        "tensor_parallel_size": 1,
    }
    assert identify() == identify(
        {"source": copy, "name": "other", "engine_options": neutral},
        {"source": shutil.copy(corpus, tmp_path / "other.jsonl")},
        {"context": 32, "stride": 16},
        workers=3,
    )


@pytest.mark.parametrize(
    "name", ["model.safetensors", "model.pt", "config.json", "tokenizer.json", "corpus.jsonl"]
)
def test_one_changed_byte_is_noticed_even_with_the_old_size_and_time(
    identify, tmp_path, llama, monkeypatch, name
):
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", 0.02)
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.pt").write_text("weights that vLLM would load")
    time.sleep(0.05)
    before, file = identify({"source": tmp_path}), tmp_path / name
    stat = file.stat()
    file.write_bytes(file.read_bytes().replace(b"o", b"p", 1))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert identify({"source": tmp_path}) != before


def test_a_file_is_hashed_once(identify, monkeypatch):
    monkeypatch.setattr(fingerprints, "SETTLING_SECONDS", -1)
    before = identify()
    monkeypatch.delattr("hashlib.file_digest")
    assert identify() == before

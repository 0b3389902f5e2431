"""Has 3a555a6 store results that it got wrong, beside sound ones. Run it like record.py."""

import shutil
import tarfile
from pathlib import Path

import yaml

import ray_eval
from tests.support import flawed, tiny
from tests.support.corpora import letters, write_jsonl

SMALL = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
RAISED = {"source": "dynamic", "engine_options": {"hf_overrides": {"max_position_embeddings": 64}}}
JOBS = {
    "models": {
        "models": ["sound", "composing", "lossy", "dropout", "scaled"],
        "corpora": "text.jsonl",
    },
    "dynamic": {"models": [RAISED], "corpora": "text.jsonl", "protocols": {"context": [16, 64]}},
    "corpora": {
        "models": "sound",
        "corpora": [
            "plain-chat.jsonl",
            "weighted.jsonl",
            "tools.jsonl",
            {"source": "spaced.csv", "domain_field": "kind"},
        ],
    },
    "two": {"models": "sound", "corpora": "two.jsonl"},
    "gate": {"models": "twin", "gate": "sound", "corpora": "weighted.jsonl"},
}


def write_inputs(folder):
    tokenizers = {
        **dict.fromkeys(["sound", "twin"], flawed.with_tool_template()),
        "composing": flawed.composing(),
        "lossy": flawed.dropping(),
        "dropout": flawed.with_dropout(),
        "scaled": None,
    }
    for seed, (name, tokenizer) in enumerate(tokenizers.items()):
        tiny.save(folder / name, "llama", tokenizer, seed=seed, **SMALL)
    for name in "sound", "twin":  # in tokenizer_config.json, as on the hub
        shutil.rmtree(folder / name / "additional_chat_templates")
        (folder / name / "chat_template.jinja").unlink()
        tokenizers[name].save_pretrained(folder / name, save_jinja_files=False)
    flawed.with_fp8_scales(folder / "scaled")
    tiny.save(folder / "dynamic", "llama", rope_parameters=flawed.DYNAMIC, **SMALL)
    write_jsonl(folder / "text.jsonl", [letters(90 + n) + "abab e\u0301" for n in range(9)])
    write_jsonl(folder / "two.jsonl", ["i", "O"])
    ask, answer = {"role": "user", "content": "q"}, {"role": "assistant", "content": "four"}
    write_jsonl(folder / "plain-chat.jsonl", [{"messages": [ask, answer]}])
    write_jsonl(folder / "weighted.jsonl", [{"messages": [ask, answer | {"weight": 0}, answer]}])
    write_jsonl(folder / "tools.jsonl", [{"messages": [ask, answer], "tools": [{"name": "f"}]}])
    (folder / "spaced.csv").write_text("text, kind\nabc, x\ndef, y\n")
    common = {"engine": "torch", "device": "cpu", "workers": 1, "out": "out"}
    for name, job in JOBS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(job | common))


if __name__ == "__main__":
    shutil.rmtree(folder := Path("/tmp/release"), ignore_errors=True)
    write_inputs(folder)
    for name in JOBS:
        ray_eval.run(folder / f"{name}.yaml")
    shutil.rmtree(folder / "out/cache")
    with tarfile.open(Path(__file__).parent / "3a555a6/faults.tar.xz", "w:xz") as archive:
        archive.add(folder, ".")

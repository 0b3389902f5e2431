"""Records a release for the tests beside this file: its interface, and a store that it wrote.

Run it from a checkout of that release: `python PATH/record.py COMMIT`.
"""

import inspect
import json
import shutil
import sys
import tarfile
from pathlib import Path

import typer.main
import yaml

import ray_eval
from ray_eval.cli.main import app

_COMMON = {
    "corpora": {"source": "corpus.jsonl", "domain_field": "kind"},
    "engine": "torch",
    "device": "cpu",
    "workers": 1,
    "threads": 1,
    "out": "out",
}
JOBS = {
    "fleet": {
        "models": {"source": "run/step-*", "tags": ["tiny"]},
        "protocols": ["sliding", "packed"],
        **dict.fromkeys(["keep_tokens", "baselines", "confidence"], True),
    },
    "gate": {"models": "run/step-2", "gate": {"reference": "run/step-1", "noise_floor": True}},
    "task": {"models": "run/step-*", "corpora": {"source": "quiz.jsonl", "shots": 1}},
    "sample": {
        "models": "run/step-*",
        "corpora": {"source": "many.jsonl", "precision": 0.2, "seed": 1},
    },
    "early": {
        "models": "run/step-2",
        "corpora": "many.jsonl",
        "gate": {"reference": "run/step-1", "early_stop": True},
    },
    "seeded": {
        "models": "run/step-1",
        "corpora": {"source": "train.jsonl", "seed": 1},
        "protocols": {"name": "packed", "context": 16},
    },
}


def interface(out):
    """What a program may rely on, as names under headings."""
    found = {"ray_eval": ray_eval.__all__}
    for name, command in typer.main.get_command(app).commands.items():
        found[f"ray-eval {name}"] = [flag for one in command.params for flag in one.opts]
    for name in ray_eval.__all__:
        public = getattr(ray_eval, name)
        if hasattr(public, "model_fields"):
            fields = public.model_fields.items()
            found[name] = [key if f.is_required() else f"{key}={f.default!r}" for key, f in fields]
        elif inspect.isfunction(public):
            listed = inspect.signature(public).parameters.values()
            found[f"{name}()"] = [
                str(one.replace(annotation=one.empty))
                + (f" at {place}" if one.kind == one.POSITIONAL_OR_KEYWORD else "")
                for place, one in enumerate(listed)
            ]
    frames = tables_of(out) | {"compare()": ray_eval.compare("run/step-1", "run/step-2", out)}
    for name, frame in frames.items():
        found[f"columns of {name}"] = [f"{column}: {kind}" for column, kind in frame.schema.items()]
    return found


def tables_of(out):
    opened = ray_eval.open(out)
    names = [name for name in dir(opened) if not name.startswith("_")]
    return {name: getattr(opened, name).collect() for name in names}


def write_inputs(folder):
    from tests.support import sampled, tasks, tiny
    from tests.support.corpora import letters, write_jsonl

    shape = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_hidden_layers": 1}
    for step, spread in (1, 0.2), (2, 0.6):
        tiny.save(folder / f"run/step-{step}", "llama", initializer_range=spread, **shape)
    texts = [letters(60 + n) for n in range(20)]
    records = [{"text": text, "kind": "ab"[n % 2]} for n, text in enumerate(texts)]
    write_jsonl(folder / "corpus.jsonl", records)
    write_jsonl(folder / "train.jsonl", texts[:2])
    write_jsonl(folder / "quiz.jsonl", tasks.quiz(length=3))
    write_jsonl(folder / "many.jsonl", sampled.records(900))
    for name, job in JOBS.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(_COMMON | job))


def record(commit):
    folder, target = Path("/tmp/release"), Path(__file__).parent / commit
    shutil.rmtree(folder, ignore_errors=True)
    write_inputs(folder)
    for name in JOBS:
        ray_eval.run(folder / f"{name}.yaml")
    out = folder / "out"
    ray_eval.overlap(folder / "corpus.jsonl", folder / "train.jsonl", out=out, ngram=3)
    (folder / "read").mkdir()
    for name, frame in tables_of(out).items():
        frame.write_parquet(folder / "read" / f"{name}.parquet")
    target.mkdir(exist_ok=True)
    (target / "interface.json").write_text(json.dumps(interface(out), indent=1) + "\n")
    with tarfile.open(target / "store.tar.xz", "w:xz") as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    record(sys.argv[1])

"""Tasks against lm-evaluation-harness: `prompts`, `agreement`, `published` and `speed`.

Both tools get the same files, in the layouts of the hub's data sets, and word them for themselves.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import polars as pl

from benchmarks.peers import timed
from benchmarks.table import Table, alternated, spread

MODEL, TOLERANCE = "distilbert/distilgpt2", 1e-4
FILES = {
    "arc-easy": ("arc_easy.jsonl", "arc/arc_easy.yaml"),
    "hellaswag": ("hellaswag_val_1000.jsonl", "hellaswag/hellaswag.yaml"),
    "piqa": ("piqa_val.jsonl", "piqa/piqa.yaml"),
    "winogrande": ("winogrande_val.jsonl", "winogrande/default.yaml"),
    "lambada": ("lambada_openai.jsonl", "lambada/lambada_openai.yaml"),
    "mmlu": ("mmlu_test_570.jsonl", "mmlu/default/mmlu_abstract_algebra.yaml"),
}
PUBLISHED = [
    ("EleutherAI/pythia-70m", "arc-easy", {"acc": 0.3737, "acc_norm": 0.3502}),
    ("EleutherAI/pythia-70m", "piqa", {"acc": 0.5947, "acc_norm": 0.5914}),
    ("EleutherAI/pythia-70m", "winogrande", {"acc": 0.5280}),
    ("openai-community/gpt2", "lambada", {"acc": 0.3256, "answer_ppl": 40.0554}),
]
OFFLINE = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def as_on_the_hub(task, record):
    if task == "arc-easy":
        question = record["context"].removeprefix("Question: ").removesuffix("\nAnswer:")
        choices = {"text": record["choices"], "label": list("ABCDE"[: len(record["choices"])])}
        return {"question": question, "choices": choices, "answerKey": "ABCDE"[record["gold"]]}
    return (
        {"text": f"{record['context']} {record['continuation']}"} if task == "lambada" else record
    )


def write_task(data, task, shots, questions, folder):
    """Returns our corpus, and leaves the harness's file of the task beside it."""
    lines = (data / "tasks" / FILES[task][0]).read_bytes().splitlines()
    asked, examples = lines[:questions], lines[-5:]
    if task == "mmlu":  # the harness has a task for each subject
        asked, examples = asked[:10], (data / "tasks/mmlu_dev.jsonl").read_bytes().splitlines()[:5]
    name = f"{task.replace('-', '_')}_{shots}"
    files = {split: str(folder / f"{name}-{split}.jsonl") for split in ("test", "train")}
    for file, some in zip(files.values(), (asked, examples), strict=True):
        pl.DataFrame([as_on_the_hub(task, json.loads(line)) for line in some]).write_ndjson(file)
    config = {
        "include": str(Path(find_spec("lm_eval").origin).parent / "tasks" / FILES[task][1]),
        **{"task": name, "tag": [], "dataset_path": "json", "dataset_name": None},
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        **{"test_split": "test", "validation_split": None, "fewshot_split": "train"},
        **{"num_fewshot": shots, "fewshot_config": {"sampler": "first_n"}},
    }
    (folder / f"{name}.yaml").write_text(json.dumps(config))
    corpus = {"source": files["test"], "name": name, "task": task, "shots": shots}
    return corpus | ({"shots_from": files["train"]} if shots else {})


def ours(model, corpora, engine, out):
    job = {"models": [model], "corpora": corpora, "engine": engine, "dtype": "float32", "out": out}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump(job, file, default=str)
        file.flush()
        line = [sys.executable, "-m", "ray_eval", "run", file.name, "--json"]
        return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def harness(model, corpora, folder, out, *flags):
    tasks = ",".join(str(folder / f"{corpus['name']}.yaml") for corpus in corpora)
    line = [sys.executable, "-m", "lm_eval", "--model_args", f"pretrained={model},dtype=float32"]
    line += ["--tasks", tasks, "--device", "cpu", "--output_path", out, *flags]
    subprocess.run(line, env=os.environ | OFFLINE, stdout=subprocess.DEVNULL, check=True)
    return json.loads(next(Path(out).rglob("results_*.json")).read_text())["results"]


def with_bos(folder):
    from tokenizers import processors
    from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

    AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(folder)
    own = AutoTokenizer.from_pretrained(MODEL)
    bos, backend = (own.bos_token, own.bos_token_id), own.backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    named = dict.fromkeys(["bos_token", "eos_token"], bos[0])
    PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder)("a")["input_ids"][0] == bos[1]
    return folder


def agreement(data, folder):
    table = Table("tokenizer", "task", "shots", "choices", "torch", "vLLM", "accuracies")
    corpora = [write_task(data, t, k, 5 if k else 20, folder) for t in FILES for k in (0, 5)]
    for title, model in ("no BOS", MODEL), ("adds BOS", with_bos(folder / "model")):
        logged, out = folder / f"peer {title}", folder / "out"
        theirs = harness(model, corpora, folder, logged, "--log_samples", "--batch_size=4")
        both = zip(
            *(ours(model, corpora, engine, out) for engine in ("torch", "vllm")), strict=True
        )
        for corpus, rows in zip(corpora, both, strict=True):
            name = corpus["name"]
            samples = next(logged.rglob(f"samples_{name}_2*")).read_bytes().splitlines()
            samples = sorted(map(json.loads, samples), key=lambda sample: sample["doc_id"])
            expected = pl.Series([float(one[0]) for s in samples for one in s["filtered_resps"]])
            cells, known = [], [n for n in ("acc", "acc_norm") if f"{n},none" in theirs[name]]
            for row in rows:
                found = pl.read_parquet(out / "choices" / row["evaluation_id"])["log_prob"]
                worst = ((found - expected) / expected.abs().clip(1)).abs().max()
                cells.append(table.verdict(f"{worst:.0e}", worst <= TOLERANCE))
            alike = (math.isclose(row[n], theirs[name][f"{n},none"]) for row in rows for n in known)
            counts = corpus["task"], str(corpus["shots"]), str(len(expected))
            table.add(title, *counts, *cells, table.verdict("equal", all(alike)))
    return table


def prompts(data, folder):
    """Compares the text of every five-shot prompt of MMLU, in which each subject is a task."""
    os.environ.update(OFFLINE)
    from lm_eval.tasks import TaskManager

    from ray_eval import Corpus
    from ray_eval.corpus.listing import find_corpus
    from ray_eval.corpus.pieces import Piece
    from ray_eval.corpus.readers import read_documents

    files = {"test": data / "tasks" / FILES["mmlu"][0], "dev": data / "tasks/mmlu_dev.jsonl"}
    splits = {split: pl.read_ndjson(file) for split, file in files.items()}
    subjects = splits["test"]["subject"].unique(maintain_order=True).to_list()
    own_tasks = Path(find_spec("lm_eval").origin).parent / "tasks/mmlu/default"
    for name in *splits, "mmlu":
        (folder / name).mkdir()
    for subject in subjects:
        parts = {split: str(folder / f"{subject}-{split}.jsonl") for split in splits}
        for split, rows in splits.items():
            own = rows.filter(subject=subject)
            own.write_ndjson(parts[split])
            options = [pl.col("choices").list.get(n).alias(str(n)) for n in range(4)]
            letter = pl.col("answer").replace_strict(dict(enumerate("ABCD")))
            original = folder / split / f"{subject}_{split}.csv"
            own.select("question", *options, letter).write_csv(original, include_header=False)
        config = {
            "include": str(own_tasks / f"mmlu_{subject}.yaml"),
            **{"task": subject, "tag": [], "dataset_path": "json", "dataset_name": None},
            "dataset_kwargs": {"data_files": parts, "cache_dir": str(folder / "cache")},
            "num_fewshot": 5,
        }
        (folder / "mmlu" / f"{subject}.yaml").write_text(json.dumps(config))

    manager = TaskManager(include_path=str(folder / "mmlu"), include_defaults=False)
    expected = []
    for task in manager.load(subjects)["tasks"].values():
        task.build_all_requests()
        expected += [(*one.args, one.idx == one.doc["answer"]) for one in task.instances]

    table = Table("MMLU, five shots", "subjects", "choices", "prompts and answers")
    layouts = {"the hub's": files.values(), "the original": (folder / "test", folder / "dev")}
    for layout, (test, dev) in layouts.items():
        corpus = find_corpus(Corpus(source=test, task="mmlu", shots=5, shots_from=dev))
        found = [
            (prompt, f" {ending}", number == document.question.answer)
            for file in corpus.files
            for document in read_documents(Piece.whole(file), corpus.given)
            for number, (prompt, ending) in enumerate(document.question.pairs)
        ]
        verdict = table.verdict("equal", sorted(found) == sorted(expected))
        table.add(f"{layout} files", str(len(subjects)), str(len(found)), verdict)
    return table


def published(data, folder):
    table = Table("model", "task", "measure", "published", "measured")
    for model, task, expected in PUBLISHED:
        corpus = {"source": (data / "tasks" / FILES[task][0]).absolute(), "task": task}
        (row,) = ours(model, [corpus], "torch", folder / "out")
        for name, value in expected.items():
            # They were made in float16, which flips a few answers.
            is_near = math.isclose(row[name], value, rel_tol=1e-3, abs_tol=0.005)
            table.add(model, task, name, str(value), table.verdict(f"{row[name]:.4f}", is_near))
    return table


def speed(data, folder, rounds=1, sizes=((0, 800, 2), (5, 150, 3))):
    table = Table("ARC-Easy", "s, ours", "s, lm-eval", "lm-eval over ours", "target")
    model = PUBLISHED[0][0]

    def turn(batch, corpus):
        with tempfile.TemporaryDirectory() as out:
            if batch is None:
                return ours(model, [corpus], "torch", out)[0]["acc"]
            flags = folder, out, f"--batch_size={batch}"
            return harness(model, [corpus], *flags)[corpus["name"]]["acc,none"]

    for shots, questions, target in sizes:
        few = write_task(data, "arc-easy", shots, questions // 10, folder)
        turn(None, few)
        best = min((4, 16, 64), key=lambda batch: timed(turn, batch, few)[1])
        corpus, seconds = (
            write_task(data, "arc-easy", shots, questions, folder),
            {None: [], best: []},
        )
        for number in range(rounds):
            found = {batch: timed(turn, batch, corpus) for batch in alternated(number, *seconds)}
            if abs(found[None][0] - found[best][0]) * questions > 1.5:
                sys.exit(f"The accuracies differ: {found}")
            for batch, (_, took) in found.items():
                seconds[batch].append(took)
        ratios = [peer / own for own, peer in zip(*seconds.values(), strict=True)]
        verdict = table.verdict(str(target), statistics.median(ratios) >= target)
        title = f"{questions:,} questions, {shots} shots (batch {best})"
        table.add(title, *(spread(one, ".1f") for one in seconds.values()), spread(ratios), verdict)
    return table


if __name__ == "__main__":
    parts = {part.__name__: part for part in (prompts, agreement, published, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("parts", nargs="+", choices=parts)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        tables = [parts[name](given.corpora, Path(scratch)) for name in given.parts]
    print(*tables, sep="\n")
    sys.exit(f"{misses} missed." if (misses := sum(table.misses for table in tables)) else 0)

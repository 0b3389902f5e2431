"""The flags that describe a job, and the job that they make."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from ray_eval.core.errors import InputError

if TYPE_CHECKING:
    from ray_eval.spec.job import Job


def _flag(panel: str, metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


_what = functools.partial(_flag, "What to score")
_CORPORA = "How to read each corpus"
_read = functools.partial(_flag, _CORPORA)
_how = functools.partial(_flag, "How to run it")
_MORE = "What else to measure"
_GATE = "The gate"
_gate = functools.partial(_flag, _GATE)


def _switch(name: str, text: str, panel: str = _GATE) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel)


_PROTOCOLS = "sliding (default), chunked, single-pass, packed, hf, gptq, llama-cpp, lm-eval, paloma"

Out = Annotated[str | None, _how("FOLDER_OR_URL", "Where results go. Default: ray-eval-out.")]
Address = Annotated[str | None, _how("RAY_ADDRESS", "Join this cluster, or 'auto'.")]
Json = Annotated[bool, typer.Option("--json", help="Print the rows as a JSON array.")]
Rescore = Annotated[bool, typer.Option("--rescore", help="Score stored results again.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Ray's and the engines' logs.")]


def job_from_flags(
    job_file: Annotated[
        Path | None, typer.Argument(metavar="[JOB.yaml]", help="A job file. Flags override it.")
    ] = None,
    model: Annotated[
        list[str] | None,
        _what("M", "A hub NAME or NAME@REVISION, folder, GGUF file, URL or glob. Repeatable."),
    ] = None,
    tokenizer: Annotated[str | None, _what("M", "Use this model's tokenizer for all.")] = None,
    base: Annotated[
        str | None, _what("M", "A state dict's architecture, or an adapter's base model.")
    ] = None,
    corpus: Annotated[
        list[str] | None, _what("PATH", "A file, folder, glob, hub data set or task. Repeatable.")
    ] = None,
    protocol: Annotated[list[str] | None, _what("NAME", f"{_PROTOCOLS}. Repeatable.")] = None,
    context: Annotated[list[int] | None, _what("N", "Tokens in a window. Repeatable.")] = None,
    stride: Annotated[
        list[int] | None, _what("N", "Tokens between windows (sliding, hf). Repeatable.")
    ] = None,
    max_windows: Annotated[int | None, _what("N", "Score only the first N windows.")] = None,
    config: Annotated[str | None, _read("NAME", "A hub data set's configuration.")] = None,
    split: Annotated[str | None, _read("NAME", "A data set's split.")] = None,
    format: Annotated[
        str | None, _read("NAME", "text, json, csv, tsv, raw-tsv, parquet, arrow or tokens.")
    ] = None,
    token_dtype: Annotated[
        str | None, _read("TYPE", "The type of ids in a headerless file, such as uint16.")
    ] = None,
    encoding: Annotated[str | None, _read("NAME", "The files' encoding. Default: utf-8.")] = None,
    document_per: Annotated[
        str | None, _read("UNIT", "Split plain text by: file (default), line or paragraph.")
    ] = None,
    keep_line_ends: Annotated[
        bool, _switch("--keep-line-ends", "Keep CRLF in plain text.", _CORPORA)
    ] = False,
    skip_broken: Annotated[
        bool, _switch("--skip-broken", "Skip and count broken records.", _CORPORA)
    ] = False,
    text_field: Annotated[str | None, _read("NAME", "The text's field. Default: text.")] = None,
    prompt_field: Annotated[str | None, _read("NAME", "A prompt, which is not scored.")] = None,
    input_field: Annotated[str | None, _read("NAME", "A prompt's second part (Alpaca).")] = None,
    completion_field: Annotated[
        str | None, _read("NAME", "The completion, which is scored.")
    ] = None,
    messages_field: Annotated[str | None, _read("NAME", "The field of a chat.")] = None,
    tokens_field: Annotated[str | None, _read("NAME", "Token ids. Default: input_ids.")] = None,
    id_field: Annotated[str | None, _read("NAME", "The document id's field. Default: id.")] = None,
    domain_field: Annotated[str | None, _read("NAME", "Group results by this field.")] = None,
    domain_from: Annotated[str | None, _read("WHAT", "Group results by: folder or file.")] = None,
    task: Annotated[
        str | None, _read("NAME", "Read the corpus as this task, such as hellaswag or mmlu.")
    ] = None,
    answers: Annotated[
        str | None,
        _read("WAY", "How a task's answers are written: from-0, from-1, letters or text."),
    ] = None,
    max_documents: Annotated[int | None, _read("N", "Keep the first N records.")] = None,
    shots: Annotated[int | None, _read("N", "Examples before each of a task's questions.")] = None,
    shots_from: Annotated[str | None, _read("PATH", "The file of those examples.")] = None,
    exclude_ids: Annotated[str | None, _read("FILE", "Leave out the ids in this file.")] = None,
    min_chars: Annotated[int | None, _read("N", "Leave out shorter documents.")] = None,
    sample: Annotated[int | None, _read("N", "Draw N documents at random.")] = None,
    sample_per_domain: Annotated[int | None, _read("N", "Draw N from each domain.")] = None,
    precision: Annotated[
        float | None, _read("SHARE", "Stop when perplexity is this precise: 0.01 is 1%.")
    ] = None,
    precision_per_domain: Annotated[
        float | None, _read("SHARE", "Like --precision, for each domain.")
    ] = None,
    seed: Annotated[int | None, _read("N", "The random seed. Default: 0.")] = None,
    engine: Annotated[str | None, _how("NAME", "auto, vllm or torch.")] = None,
    dtype: Annotated[str | None, _how("NAME", "auto, float32, bfloat16 or float16.")] = None,
    device: Annotated[str | None, _how("NAME", "auto, cpu or gpu.")] = None,
    executor: Annotated[str | None, _how("NAME", "auto, local (in this process) or ray.")] = None,
    workers: Annotated[int | None, _how("N", "Workers at one time. Default: all that fit.")] = None,
    threads: Annotated[int | None, _how("N", "CPU threads of each worker.")] = None,
    address: Address = None,
    out: Out = None,
    track: Annotated[
        list[str] | None, _how("NAME", "Log to tensorboard, wandb or mlflow. Repeatable.")
    ] = None,
    keep_tokens: Annotated[
        bool, _switch("--keep-tokens", "Store every token's loss.", _MORE)
    ] = False,
    baselines: Annotated[
        bool, _switch("--baselines", "Add unigram, bigram, gzip, xz and zstd.", _MORE)
    ] = False,
    confidence: Annotated[
        bool, _switch("--confidence", "Add entropy, top-1 accuracy and temperatures.", _MORE)
    ] = False,
    temperature: Annotated[
        list[float] | None, _flag(_MORE, "T", "Also try T. Implies --confidence. Repeatable.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the models' own code run.")
    ] = False,
    reference: Annotated[str | None, _gate("M", "The model to compare the others with.")] = None,
    candidate: Annotated[list[str] | None, _gate("M...", "The models to judge.")] = None,
    candidate_engine: Annotated[str | None, _gate("NAME", "--engine, for candidates only.")] = None,
    candidate_dtype: Annotated[str | None, _gate("NAME", "--dtype, for candidates only.")] = None,
    max_ppl_ratio: Annotated[
        float | None, _gate("R", "Perplexity ratio limit. Default: 1.02.")
    ] = None,
    max_kld: Annotated[
        float | None, _gate("K", "KL divergence limit, in nats. Default: 0.05.")
    ] = None,
    min_top1_agreement: Annotated[
        float | None, _gate("SHARE", "Lowest top-1 agreement, such as 0.95.")
    ] = None,
    max_acc_drop: Annotated[
        float | None, _gate("SHARE", "Limit on a whole task's accuracy drop: 0.01 is one point.")
    ] = None,
    each_domain: Annotated[
        bool, _switch("--each-domain", "Apply the limits to each domain too.")
    ] = False,
    noise_floor: Annotated[
        bool, _switch("--noise-floor", "Also score the reference as a candidate.")
    ] = False,
    early_stop: Annotated[
        bool, _switch("--early-stop", "Stop scoring a candidate once its verdict is clear.")
    ] = False,
) -> "Job":
    flags = dict(locals())
    from ray_eval.spec.job import Corpus, Gate, Limits
    from ray_eval.spec.job_file import make_job, read_job
    from ray_eval.spec.windows import RULES

    model = [*(model or ()), *(candidate or ())] or None
    lists = _given(
        models=model and [{"source": source} for source in model],
        corpora=corpus and [{"source": source} for source in corpus],
        protocols=protocol and [{"name": name} for name in protocol],
    )
    if not job_file and not (model and corpus):
        models = "--candidate" if reference or candidate else "--model"
        raise InputError(f"Give a job file, or both {models} and --corpus.")
    job = read_job(job_file, defaults=lists).model_dump() if job_file else {"protocols": [{}]}
    job |= lists | _given(
        engine=engine,
        dtype=dtype,
        device=device,
        executor=executor,
        workers=workers,
        threads=threads,
        address=address,
        out=out,
        track=track,
        keep_tokens=keep_tokens or None,
        baselines=baselines or None,
        confidence=confidence or None,
        temperatures=temperature,
    )
    flagged = _given(
        reference=reference and {"source": reference},
        max_ppl_ratio=max_ppl_ratio,
        max_kld=max_kld,
        min_top1_agreement=min_top1_agreement,
        max_acc_drop=max_acc_drop,
        noise_floor=noise_floor or None,
        early_stop=early_stop or None,
    )
    job["gate"] = gate = (job.get("gate") or {}) | flagged or None
    if (gate or each_domain or candidate) and not (gate and "reference" in gate):
        raise InputError("A gate needs a reference. Give --reference.")
    if gate and each_domain:
        limits = {key: gate.get(key, Gate.model_fields[key].default) for key in Limits.model_fields}
        gate["domains"] = gate.get("domains", {}) | {"*": limits}
    for entry in *job["models"], *([gate["reference"]] if gate else ()):
        entry |= _given(tokenizer=tokenizer, trust_remote_code=trust_remote_code or None)
        entry |= dict.fromkeys(_given(engine=engine, dtype=dtype))  # so that the flag holds for all
    for entry in job["models"]:
        entry |= _given(engine=candidate_engine, dtype=candidate_dtype, base=base)
    if task and len(job["corpora"]) > 1:
        raise InputError("--task would hold for every corpus. Give each its 'task' in a job file.")
    for entry in job["corpora"]:
        entry |= _given(
            **{k: v for k, v in flags.items() if k in Corpus.model_fields and v is not False}
        )
    for entry in job["protocols"]:
        entry |= _given(context=_one_or_all(context), max_windows=max_windows)
    strided = [
        p for p in job["protocols"] if getattr(RULES.get(p.get("name")), "has_stride", False)
    ]
    for entry in strided or job["protocols"]:
        entry |= _given(stride=_one_or_all(stride))
    return make_job(job)


Command = Callable[..., None]
_FLAGS = inspect.signature(job_from_flags).parameters


def takes_job(*, with_gate: bool) -> Callable[[Command], Command]:
    """Gives a command the flags above, in place of its first parameter: the job."""
    names = [name for name in _FLAGS if with_gate or _panel(name) != _GATE]
    return lambda command: _taking(command, names, job_from_flags)


def takes_corpus(command: Command) -> Command:
    """Likewise the flags that say how a corpus is read, as keys of a corpus."""
    names = [name for name in _FLAGS if _panel(name) == _CORPORA]
    reading = names[: names.index("max_documents")]  # the rest select
    return _taking(command, reading, lambda **flags: {k: v for k, v in flags.items() if v})


def _panel(name: str) -> object:
    return _FLAGS[name].annotation.__metadata__[0].rich_help_panel


def _taking(command: Command, names: list[str], combine: Callable[..., object]) -> Command:
    def with_flags(**arguments: Any) -> None:
        command(combine(**{name: arguments.pop(name) for name in names}), **arguments)

    own = list(inspect.signature(command).parameters.values())[1:]
    flags = [
        flag.replace(kind=flag.KEYWORD_ONLY) for flag in (*map(_FLAGS.__getitem__, names), *own)
    ]
    with_flags.__name__, with_flags.__doc__ = command.__name__, command.__doc__
    with_flags.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    return with_flags


class Spreading(TyperCommand):
    """Lets one --candidate or --train take several paths, as a shell gives them for `*.gguf`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        for word in args:
            is_path = not word.startswith("-") and not word.endswith((".yaml", ".yml"))
            flag = spread[-2:-1]
            spread += (
                [*flag, word] if is_path and flag in (["--candidate"], ["--train"]) else [word]
            )
        return super().parse_args(ctx, spread)


def _one_or_all(numbers: list[int] | None) -> int | list[int] | None:
    return numbers[0] if numbers and len(numbers) == 1 else numbers


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}

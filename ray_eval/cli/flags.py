"""The flags that describe a job, and the job that they make.

Most are made from the classes of `spec/job.py`: the key `text_field` becomes `--text-field`, with
the key's docstring as its help.
"""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from ray_eval.core.errors import InputError

if TYPE_CHECKING:
    from ray_eval.spec.job import Job

Function = Callable[..., None]
Flags = dict[str, Any]
"""The annotation from which Typer makes each flag, by the name under which its value is passed."""

_WHAT = "What to score"
_GATE = "The gate"
_PANELS = {
    "Model": _WHAT,
    "Protocol": _WHAT,
    "Corpus": "How to read each corpus",
    "Job": "How to run it, and what else to measure",
    "Watch": "Regressions",
    "Gate": _GATE,
}
# A flag applies to every entry of a list, so the keys that tell entries apart have none.
_WITHOUT_FLAG = {"name", "source", "revision"}
_MODEL_KEYS_WITHOUT_FLAG = {"series", "step", "convert", "factory", "code", "context_limit"}
_MODEL_OVERRIDES = {"engine", "dtype", "baseline"}  # their flags set the job's keys of these names
_RENAMED = {"temperatures": "temperature", "cache_types": "cache-type"}
_TAKING_SEVERAL = ("--candidate", "--train", "--cache-type")
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
_METAVARS = {str: "TEXT", int: "N", float: "X"}


def _flag(kind: Any, metavar: str | None, text: str, panel: str | None, *names: str) -> Any:
    option = typer.Option(
        *names, metavar=metavar, help=text, rich_help_panel=panel, show_default=False
    )
    return Annotated[kind, option]


Out = Annotated[
    str | None,
    typer.Option(metavar="FOLDER_OR_URL", help="Where results are. Default: ray-eval-out."),
]
Address = Annotated[
    str | None, typer.Option(metavar="RAY_ADDRESS", help="Join this cluster, or 'auto'.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the rows as a JSON array.")]
Rescore = Annotated[bool, typer.Option("--rescore", help="Score stored results again.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Ray's and the engines' logs.")]


def takes_job(*, with_gate: bool) -> Callable[[Function], Function]:
    """Gives a command the job's flags, in place of its first parameter: the job."""
    flags = functools.partial(_job_flags, with_gate)
    return lambda command: _with_flags(command, flags, job_from_flags)


def takes_corpus(command: Function) -> Function:
    """Gives a command the flags that say how a corpus is read, and passes it a dict of them."""
    return _with_flags(command, _reading_flags, dict)


def _with_flags(
    command: Function, make_flags: Callable[[], Flags], combine: Callable[..., object]
) -> Function:
    _, *own = inspect.signature(command).parameters.values()

    def with_flags(**arguments: Any) -> None:
        own_arguments = {parameter.name: arguments.pop(parameter.name) for parameter in own}
        given = {name: value for name, value in arguments.items() if _is_given(value)}
        command(combine(**given), **own_arguments)

    with_flags.__name__ = command.__name__
    with_flags.__doc__ = command.__doc__
    with_flags.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    with_flags.make_flags = make_flags  # type: ignore[attr-defined]
    return with_flags


def _is_given(value: object) -> bool:
    return value is not False and value not in (None, (), [])


class Command(TyperCommand):
    """Makes its flags only when it is used, so that `ray-eval --help` need not import the job."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._own_params: list[Any] = vars(self).pop("params")

    @functools.cached_property
    def params(self) -> list[Any]:  # type: ignore[override]
        make_flags = getattr(self.callback, "make_flags", dict)
        return [*_typer_params(make_flags()), *self._own_params]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Lets some flags take several values, as a shell gives them for `*.gguf`."""
        words: list[str] = []
        for word in args:
            flag, _, value = word.partition("=")
            if value and flag in _TAKING_SEVERAL:
                words += [flag, value]
                continue
            is_value = not word.startswith("-") and not word.endswith((".yaml", ".yml"))
            if is_value and len(words) > 1 and words[-2] in _TAKING_SEVERAL:
                words.append(words[-2])
            words.append(word)
        return super().parse_args(ctx, words)


def _typer_params(flags: Flags) -> list[Any]:
    """Has Typer read the flags off a function's signature, which is its only public way."""

    def function() -> None:
        pass

    kind = inspect.Parameter.KEYWORD_ONLY
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [inspect.Parameter(name, kind, default=None, annotation=flags[name]) for name in flags]
    )
    app = typer.Typer(add_completion=False)
    app.command()(function)
    return list(typer.main.get_command(app).params)


# From the job's keys to flags.


def _job_flags(with_gate: bool) -> Flags:
    from ray_eval.spec.windows import RULES

    job_file = typer.Argument(metavar="[JOB.yaml]", help="A job file. Flags override it.")
    model = "A hub NAME or NAME@REVISION, folder, GGUF file, glob, bucket or server. Repeatable."
    corpus = "A file, folder, glob, hub data set or task. Repeatable."
    protocol = f"One of {', '.join(RULES)}. Default: sliding. Repeatable."
    flags = {
        "job_file": Annotated[Path | None, job_file],
        "model": _flag(list[str], "M", model, _WHAT),
        "corpus": _flag(list[str], "PATH", corpus, _WHAT),
        "protocol": _flag(list[str], "NAME", protocol, _WHAT),
    }
    for section in "Protocol", "Model", "Corpus", "Job", "Watch":
        flags |= _flags_of(section)
    if with_gate:
        flags |= {
            "reference": _flag(str, "M", "The model to compare the others with.", _GATE),
            "candidate": _flag(list[str], "M...", "The models to judge.", _GATE),
            "candidate_engine": _flag(str, "NAME", "--engine, for candidates only.", _GATE),
            "candidate_dtype": _flag(str, "NAME", "--dtype, for candidates only.", _GATE),
            **_flags_of("Gate"),
        }
    return flags


def _reading_flags() -> Flags:
    flags = _flags_of("Corpus")
    keys = list(flags)
    return {key: flags[key] for key in keys[: keys.index("shots")]}  # the rest select documents


@functools.cache
def _flags_of(section: str) -> Flags:
    """Makes a flag for each key of this class that holds a plain value, or a list of them."""
    without_flag = _WITHOUT_FLAG
    if section == "Model":
        without_flag = without_flag | _MODEL_KEYS_WITHOUT_FLAG | _MODEL_OVERRIDES
    flags = {}
    for key, schema in _schemas()[section]["properties"].items():
        forms = schema.get("anyOf", [schema])
        element = forms[0].get("items", forms[0])
        if key in without_flag or element.get("type") not in _TYPES:
            continue
        kind: Any = _TYPES[element["type"]]
        metavar = _METAVARS.get(kind)
        sentences = [schema.get("description", "").replace("\n", " ").replace("`", "")]
        if "enum" in element:
            metavar = "NAME"
            sentences.append(f"One of {', '.join(element['enum'])}.")
        if schema.get("default"):
            sentences.append(f"Default: {schema['default']}.")
        # Where a key takes a text or a list, the text stands for the list, as a file of ids does.
        if forms[0]["type"] != "string" and any("items" in form for form in forms):
            kind = list[kind]
            sentences.append("Repeatable.")
        name = "--" + _RENAMED.get(key, key).replace("_", "-")
        if name in _TAKING_SEVERAL:
            metavar = "NAME..."
        flags[key] = _flag(kind, metavar, " ".join(sentences), _PANELS[section], name)
    return flags


@functools.cache
def _schemas() -> dict[str, Any]:
    """Returns the JSON Schema of each of the job's classes, by its name."""
    from ray_eval.spec.job import Job

    schema = Job.model_json_schema()
    return {"Job": schema, **schema["$defs"]}


# From flags to a job.


def job_from_flags(job_file: Path | str | None = None, **flags: Any) -> "Job":
    from ray_eval.spec.job_file import gate_as_given, make_job, read_job

    lists = _lists(flags)
    if job_file:
        in_file = read_job(Path(job_file), defaults=lists)
        job = in_file.model_dump()
        job["gate"] = gate_as_given(in_file)
    elif "models" in lists and "corpora" in lists:
        job = {"protocols": [{}], "watch": {}, "gate": None}
    else:
        models = "--candidate" if flags.keys() & {"reference", "candidate"} else "--model"
        raise InputError(f"Give a job file, or both {models} and --corpus.")
    job |= lists | _pick(flags, _flags_of("Job"))
    if "corpora" in lists:
        job["suites"] = _suites_within(job.get("suites", {}), flags["corpus"])
    job["watch"] |= _pick(flags, _flags_of("Watch"))
    job["gate"] = _gate(job["gate"] or {}, flags)
    _override_models(job, flags)
    if "task" in flags and len(job["corpora"]) > 1:
        raise InputError("--task would hold for every corpus. Give each its 'task' in a job file.")
    for corpus in job["corpora"]:
        corpus |= _pick(flags, _flags_of("Corpus"))
    _override_protocols(job["protocols"], flags)
    return make_job(job)


def _lists(flags: dict[str, Any]) -> dict[str, Any]:
    """Returns the job's lists that the flags replace."""
    models = [*flags.get("model", ()), *flags.get("candidate", ())]
    lists = {
        "models": [{"source": source} for source in models],
        "corpora": [{"source": source} for source in flags.get("corpus", ())],
        "protocols": [{"name": name} for name in flags.get("protocol", ())],
    }
    return {key: entries for key, entries in lists.items() if entries}


def _suites_within(suites: dict[str, Any], sources: list[str]) -> dict[str, Any]:
    """Leaves out a job file's suites whose corpora --corpus has replaced."""
    from ray_eval.spec.job import Corpus, goes_by

    corpora = [Corpus(source=source) for source in sources if source]
    return {
        name: suite
        for name, suite in suites.items()
        if all(any(goes_by(one, member) for one in corpora) for member in suite["corpora"])
    }


def _gate(in_file: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any] | None:
    gate = in_file | _pick(flags, _flags_of("Gate"))
    if "reference" in flags:
        gate["reference"] = {"source": flags["reference"]}
    if not (gate or "candidate" in flags):
        return None
    if "reference" not in gate:
        raise InputError("A gate needs a reference. Give --reference.")
    return gate


def _override_models(job: dict[str, Any], flags: dict[str, Any]) -> None:
    from ray_eval.spec.engine_options import is_server
    from ray_eval.spec.job import SERVER_KEYS

    # A model's own value would win over the job's, and the flag is meant for all.
    cleared = dict.fromkeys(_MODEL_OVERRIDES & flags.keys())
    for_servers = _pick(flags, SERVER_KEYS)
    models = list(job["models"])
    for model in models:
        model |= cleared | _pick(flags, _flags_of("Model").keys() - for_servers.keys())
        for key in "engine", "dtype":
            if f"candidate_{key}" in flags and not is_server(model["source"]):
                model[key] = flags[f"candidate_{key}"]
    if job["gate"]:
        job["gate"]["reference"] |= cleared | _pick(flags, ("tokenizer", "trust_remote_code"))
        models.append(job["gate"]["reference"])
    # If no model is a server, all get a server's keys, so that the job is refused.
    for model in [one for one in models if is_server(one.get("source", ""))] or models:
        model |= for_servers


def _override_protocols(protocols: list[dict[str, Any]], flags: dict[str, Any]) -> None:
    from ray_eval.spec.windows import RULES

    given = _pick(flags, _flags_of("Protocol"))
    for key in "context", "stride":
        if len(given.get(key, ())) == 1:
            given[key] = given[key][0]
    stride = _pick(given, ["stride"])
    for protocol in protocols:
        protocol |= _pick(given, given.keys() - stride.keys())
    # If no protocol takes a stride, all get it, so that the job is refused.
    strided_names = [name for name, rule in RULES.items() if rule.has_stride]
    strided = [protocol for protocol in protocols if protocol.get("name") in strided_names]
    for protocol in strided or protocols:
        protocol |= stride


def _pick(values: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in keys}

"""What to evaluate. One description serves the YAML file, the flags and the Python API."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from ray_eval.core.errors import suggest
from ray_eval.spec import engine_options
from ray_eval.spec.values import (
    Command,
    Contexts,
    Count,
    FactoryGiven,
    Ids,
    Positive,
    Precision,
    Seed,
    Shots,
    Source,
    Step,
    Strides,
    Temperature,
    Text,
    Variable,
    as_whole_number,
    is_in_memory,
    is_table,
    no_bool,
    path_as_text,
)
from ray_eval.spec.windows import RULES

DEFAULT_OUT = "ray-eval-out"
MAX_EVALUATIONS = 100_000
USUAL_TEMPERATURES = (0.5, 0.7, 0.85, 1.0, 1.15, 1.4, 2.0)
EACH_DOMAIN = "*"
NO_DOMAIN = "(none)"  # stands for a missing domain, in reports and in a gate's limits
HUB_SCHEME = "hf://datasets/"
LM_EVAL = "lm-eval:"
LM_EVAL_SEED = 1234
SHORT_NAMES = {
    "wikitext-2": {"source": "Salesforce/wikitext", "config": "wikitext-2-raw-v1", "split": "test"},
    "wikitext-103": {
        "source": "Salesforce/wikitext",
        "config": "wikitext-103-raw-v1",
        "split": "test",
    },
    "c4": {"source": "allenai/c4", "config": "en", "split": "validation"},
    "pile": {
        "source": "EleutherAI/pile_val_test",
        "split": "validation",
        "domain_field": "meta.pile_set_name",
    },
    "hellaswag": {"source": "Rowan/hellaswag", "split": "validation"},
    "arc-easy": {"source": "allenai/ai2_arc", "config": "ARC-Easy", "split": "test"},
    "arc-challenge": {"source": "allenai/ai2_arc", "config": "ARC-Challenge", "split": "test"},
    "piqa": {"source": "baber/piqa", "split": "validation"},
    "winogrande": {
        "source": "allenai/winogrande",
        "config": "winogrande_xl",
        "split": "validation",
    },
    "lambada": {"source": "EleutherAI/lambada_openai", "config": "default", "split": "test"},
    "mmlu": {"source": "cais/mmlu", "config": "all", "split": "test", "domain_field": "subject"},
}
SERVER_KEYS = ("served_model", "api_key_env", "concurrency")
_ANY_MODELS_KEYS = (
    *("source", "name", "tokenizer", "trust_remote_code"),
    *("series", "step", "recipe", "tags", "baseline"),
)
_SERVER_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^\s?#]*)?", re.I)
_BATCH = "max_num_batched_tokens"
_MODEL_RIVALS = (
    ("factory", "convert", "base"),
    ("factory", "convert", "state_key"),
    ("factory", "revision", "revisions"),
    ("convert", "revision", "revisions"),
)
_LM_EVAL_KEYS = (
    *("source", "name", "shots", "chat_template", "seed", "max_documents", "exclude_ids"),
    *("sample", "sample_per_domain", "precision", "precision_per_domain", "skip_broken"),
)
_CORPUS_RIVALS = (
    ("text_field", "completion_field", "messages_field", "tokens_field", "task"),
    ("domain_field", "domain_from"),
    ("sample", "sample_per_domain"),
)

EngineName = Annotated[
    str,
    AfterValidator(engine_options.check_engine_name),
    WithJsonSchema({"enum": ["auto", *engine_options.CATALOG], "type": "string"}),
]
ExecutorName = Literal["auto", "local", "ray"]
TrackerName = Literal["tensorboard", "wandb", "mlflow"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Format = Literal["text", "json", "csv", "tsv", "raw-tsv", "parquet", "arrow", "tokens"]
TaskName = Literal[
    "hellaswag", "arc-easy", "arc-challenge", "piqa", "winogrande", "lambada", "mmlu"
]
Answers = Literal["from-0", "from-1", "letters", "text"]
TokenDtype = Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]


class _Strict(BaseModel):
    # A job can hold a URL with a password in it, which an error must not repeat.
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        arbitrary_types_allowed=True,
    )
    _shorthand: ClassVar[str | None] = None  # the key that a bare string stands for

    @model_validator(mode="before")
    @classmethod
    def _expand_and_check_keys(cls, given: Any) -> Any:
        in_memory = cls is Corpus and is_in_memory(given)
        if cls._shorthand and (in_memory or isinstance(given, str | os.PathLike)):
            return {cls._shorthand: given}
        if cls is Model and callable(given):
            return {"factory": given}
        if isinstance(given, dict):
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return given


class Model(_Strict):
    """A causal language model, or several: Transformers' format, GGUF, or a module of your own."""

    _shorthand = "source"

    source: Annotated[str, BeforeValidator(path_as_text)] = ""
    """A hub name with an optional @revision; the path or URL of a folder or file; a glob; or a
    server's http:// or https:// URL."""
    name: Text | None = None
    """What the results call it. The default is the source."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""
    tokenizer: Text | None = None
    """Another model whose tokenizer to use, written like `source`."""
    engine: EngineName | None = None
    """Overrides the job's."""
    dtype: Dtype | None = None
    """Overrides the job's."""
    engine_options: dict[str, JsonValue] = {}
    """Arguments for the engine, under vLLM's names, or llama.cpp's for a GGUF file."""
    trust_remote_code: bool = False
    """Lets the Python files that come with the model run."""
    unused_weights: tuple[Text, ...] = ()
    """Patterns of weights in its files that the model may leave unused."""

    revisions: tuple[Text, ...] = ()
    """Several branches or tags on the hub, or patterns of them such as `step*`."""
    every: Count | None = None
    """With a glob or revisions, keeps the steps that are multiples of this."""
    marker: Text | None = None
    """A file in a checkpoint's folder, without which it is left for the next run."""
    series: Text | None = None
    """The training run that it belongs to. A glob's default is the name with * for the step."""
    step: Step | None = None
    """Its place in the series. The default comes from its name."""
    recipe: Text | None = None
    """Runs of one recipe differ only in their seeds. The default is the series without its seed."""
    tags: tuple[Text, ...] = ()
    """Labels of your choice, stored in `results`."""
    baseline: Text | None = None
    """Overrides the one under the job's `watch`."""

    base: Text | None = None
    """The model that this LoRA adapter goes on, or whose architecture these bare weights have."""
    state_key: str | None = None
    """Where the weights are in a checkpoint that holds several models, such as `ema`."""
    convert: Command | None = None
    """A command that reads {source} and writes Transformers' format into the folder {target}."""
    factory: FactoryGiven | None = None
    """`module:function`, which takes the source, if any, and returns (module, characters)."""
    code: Text | None = None
    """The folder of the factory's module, or in which to convert. The default is the job file's."""
    context_limit: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens that a factory's module takes."""

    served_model: Text | None = None
    """Which of a server's models. The default is its only one."""
    api_key_env: Variable | None = None
    """The environment variable that holds a server's key."""
    concurrency: Annotated[Count, Field(le=256)] = 8
    """The most requests that a server gets at one time."""

    @field_validator("engine_options")
    @classmethod
    def _check_options(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        given = {key: as_whole_number(value) for key, value in given.items()}
        fault = engine_options.fault(given)
        if fault:
            raise ValueError(fault)
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.source or self.factory):
            raise ValueError("the key 'source' is missing. Add it.")
        _check_rivals(self, _MODEL_RIVALS)
        _check_server(self)
        if self.context_limit and not self.factory:
            raise ValueError("context_limit goes with a factory. Set the protocol's context.")
        is_on_torch = self.engine in (None, "auto", "torch")
        if self.factory and (not is_on_torch or self.engine_options.keys() - {_BATCH}):
            raise ValueError(f"a factory's module runs on torch, with no option but {_BATCH}.")
        return self


def is_served(model: Model) -> bool:
    return engine_options.is_server(model.source)


def _check_server(model: Model) -> None:
    given = _given_keys(model, Model.model_fields)
    if not is_served(model):
        misplaced = [key for key in given if key in SERVER_KEYS]
        if misplaced:
            raise ValueError(f"{misplaced[0]} goes with a server's URL. Remove it.")
        return
    # The URL is not repeated, since it may hold a password.
    if not _SERVER_URL.fullmatch(model.source):
        raise ValueError(
            "write a server's URL as http://HOST:PORT/v1, with no password, ? or #. Name its model "
            "with served_model, and the variable that holds its key with api_key_env."
        )
    misplaced = [key for key in given if key not in (*_ANY_MODELS_KEYS, *SERVER_KEYS)]
    if misplaced:
        raise ValueError(f"{misplaced[0]} cannot be set for a server. Remove it.")


def name_of(model: Model) -> str:
    if model.name:
        return model.name
    if model.served_model:
        return f"{model.source.rstrip('/')}#{model.served_model}"
    source = model.source.rstrip("/") or factory_name(model.factory)
    return f"{source}@{model.revision}" if model.revision else source


def factory_name(factory: object) -> str:
    return factory if isinstance(factory, str) else getattr(factory, "__name__", "factory")


def _given_keys(entry: _Strict, keys: Iterable[str]) -> list[str]:
    """Returns those that have another value than their default."""
    return [key for key in keys if getattr(entry, key) != type(entry).model_fields[key].default]


def _check_rivals(entry: _Strict, groups: tuple[tuple[str, ...], ...]) -> None:
    for rivals in groups:
        given = _given_keys(entry, rivals)
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} cannot be combined. Give one.")


class Template(_Strict):
    """Makes a question of each record. In its texts, {name} stands for the field of that name."""

    context: str | tuple[str, ...] | None = None
    """The question, or a list of contexts from which to choose the one that fits the ending."""
    choices: str | tuple[str, ...] | None = None
    """A list of texts, or the {field} that holds the list."""
    ending: str | None = None
    """In place of choices: what follows the right context, or what the model must write."""
    answer: str | None = None
    """The right choice's number, letter or text."""
    intro: str = ""
    """What goes before the examples and the question."""

    @field_validator("*", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [cls._as_text(item) for item in given]
        if isinstance(given, bool | dict):
            raise ValueError(
                "YAML does not take yes, no, true, false or {field} for text. Put it in quotes."
            )
        return str(given) if isinstance(given, int) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_rivals(self, (("choices", "ending"),))
        return self


def _task(given: Any) -> Any:
    if not isinstance(given, str):
        return Template.model_validate(given)
    if given not in get_args(TaskName):
        raise ValueError(f"unknown task {given!r}. {suggest(given, get_args(TaskName))}")
    return given


class Corpus(_Strict):
    """Documents to score, or questions."""

    _shorthand = "source"

    source: Source
    """A file, folder or glob, on disk or in a bucket; hf://datasets/OWNER/NAME; one of
    wikitext-2, wikitext-103, c4 and pile; a task's short name; or lm-eval:NAME."""
    name: Text | None = None
    """What the results call it. The default is the last part of the source."""
    config: Text | None = None
    """Which configuration of a data set on the hub."""
    split: Text | None = None
    """Which split of a data set on the hub, or of one that `datasets` saved."""
    revision: Text | None = None
    """A branch, tag or commit on the hub."""

    format: Format | None = None
    """What the files hold. By default their extensions decide."""
    token_dtype: TokenDtype | None = None
    """The type of the ids in a file of tokens that has no header or index to say it."""
    encoding: Text = "utf-8"
    """The encoding of text, JSON, CSV and TSV files."""
    document_per: Literal["file", "line", "paragraph"] = "file"
    """How plain text is divided. Blank lines separate paragraphs."""
    keep_line_ends: bool = False
    """Keeps CRLF and CR in plain text, which are otherwise read as LF."""
    skip_broken: bool = False
    """Skips and counts broken records, which otherwise stop the job."""

    text_field: Text | None = None
    """The field that holds the text. The default is `text`. A dot goes into a nested record."""
    prompt_field: Text | None = None
    """The field of a prompt, which the model sees and which is not scored."""
    input_field: Text | None = None
    """The field of a prompt's second part. Each part is then followed by a blank line."""
    completion_field: Text | None = None
    """The field of the prompt's completion, which is scored."""
    messages_field: Text | None = None
    """The field of a chat, of which the assistant's turns are scored."""
    tokens_field: Text | None = None
    """The field of token ids. The default is `input_ids`, if it has masks or no text is there."""
    id_field: Text | None = None
    """The field that names a document. The default is `id` where there is one."""
    domain_field: Text | None = None
    """The field by which results are broken down."""
    domain_from: Literal["folder", "file"] | None = None
    """Takes the domain from the first folder within the source, or from the file's name."""

    task: Annotated[TaskName | Template, BeforeValidator(_task)] | None = None
    """Reads its records as questions: by a known task's name, or by a template."""
    answers: Answers | None = None
    """How a task's answers name a choice. The default is the only way that fits them all."""
    shots: Shots | None = 0
    """The examples, with their answers, that go before each question."""
    shots_from: Text | None = None
    """A file of examples. The default is a known task's training split, or the task itself."""
    chat_template: bool = False
    """Puts a task's questions in the model's chat template."""

    max_documents: Count | None = None
    """Keeps the first records, empty ones included."""
    exclude_ids: Ids = ()
    """The ids to leave out, or the path of a file with one on each line."""
    min_chars: Count | None = None
    """Leaves out documents with fewer characters to score."""
    sample: Count | None = None
    """Draws this many documents at random."""
    sample_per_domain: Count | None = None
    """Draws this many from each domain."""
    precision: Precision | None = None
    """Stops once perplexity is within this share of the whole corpus's: 0.01 is 1%."""
    precision_per_domain: Precision | None = None
    """Like `precision`, for each domain separately."""
    seed: Seed = 0
    """The random seed for sampling, a task's examples, stopping early and a server's prompts."""

    @model_validator(mode="before")
    @classmethod
    def _with_lm_evals_defaults(cls, given: Any) -> Any:
        """There a task may have its own number of shots, which None stands for."""
        keys = {"source": given} if isinstance(given, str) else given
        source = keys.get("source") if isinstance(keys, dict) else None
        if isinstance(source, str) and source.startswith(LM_EVAL):
            return {"shots": None, "seed": LM_EVAL_SEED} | keys
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ValueError(f"unknown encoding {self.encoding!r}. Try cp1252 or utf-16.") from None
        is_chat = self.prompt_field and self.messages_field
        if bool(self.prompt_field) != bool(self.completion_field) and not is_chat:
            raise ValueError("prompt_field and completion_field go together. Give both.")
        if self.input_field and not self.prompt_field:
            raise ValueError("input_field goes with prompt_field and completion_field. Give those.")
        _check_rivals(self, _CORPUS_RIVALS)
        if is_of_lm_eval(self):
            for key in _given_keys(self, Corpus.model_fields):
                if key not in _LM_EVAL_KEYS:
                    raise ValueError(f"{key} cannot be set for a task of lm-eval. Remove it.")
        elif self.shots is None:
            raise ValueError("shots is empty. Give a number.")
        for key in "sample_per_domain", "precision_per_domain":
            if getattr(self, key) and not has_domains(self):
                raise ValueError(f"{key} needs domains. Set domain_field or domain_from.")
        return self


# Functions, since every attribute of a Corpus is public.
def has_domains(corpus: Corpus) -> bool:
    short = SHORT_NAMES.get(corpus.source, {}) if isinstance(corpus.source, str) else {}
    is_named = corpus.domain_field or corpus.domain_from or corpus.task == "mmlu"
    return bool(is_named or "domain_field" in short or is_of_lm_eval(corpus))


def is_of_lm_eval(corpus: Corpus) -> bool:
    return isinstance(corpus.source, str) and corpus.source.startswith(LM_EVAL)


def lm_eval_file(corpus: Corpus) -> str | None:
    """Returns the path in a source such as lm-eval:tasks/own.yaml."""
    name = str(corpus.source).removeprefix(LM_EVAL)
    return name if name.endswith((".yaml", ".yml")) or "/" in name else None


def needs_chat_template(corpus: Corpus) -> bool:
    return bool(corpus.messages_field or corpus.chat_template)


def goes_by(corpus: Corpus, name: str) -> bool:
    """Says whether a suite may list it so: by its name, its task or the end of its source."""
    source = corpus.source.rstrip("/") if isinstance(corpus.source, str) else ""
    source = source.removeprefix(LM_EVAL)
    ending = name.removeprefix(LM_EVAL).removeprefix("./").rstrip("/")
    return name in (corpus.name, corpus.task) or f"/{source}".endswith(f"/{ending}")


def scores_in_part(corpus: Corpus) -> bool:
    return bool(corpus.completion_field or corpus.messages_field)


def is_on_hub(corpus: Corpus, folder: Path = Path()) -> bool:
    """A bare name is the hub's if it comes with a config, split or revision, and is no path."""
    source = str(corpus.source)
    has_hub_keys = corpus.config or corpus.split or corpus.revision
    is_repository = has_hub_keys and re.fullmatch(r"\w[\w.-]*/[\w.@-]+", source)
    is_name = source in SHORT_NAMES or is_repository
    return source.startswith("hf://") or bool(is_name and not (folder / source).exists())


def spelled_out(corpus: Corpus) -> Corpus:
    """Gives a corpus on the hub a URL as its source, and the keys that its short name implies."""
    source = str(corpus.source)
    short = SHORT_NAMES.get(source)
    if short is None:
        url = source if "://" in source else HUB_SCHEME + source
        return corpus.model_copy(update={"source": url})
    name = corpus.name
    if not (name or corpus.config or corpus.split):
        name = source
    unset = {key: value for key, value in short.items() if getattr(corpus, key) is None}
    if source in get_args(TaskName) and corpus.task is None:
        unset["task"] = source
    if corpus.domain_from:
        unset.pop("domain_field", None)
    return corpus.model_copy(update=unset | {"source": HUB_SCHEME + short["source"], "name": name})


def _as_list(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


class Suite(_Strict):
    """Several of the job's corpora with one score: all tasks, or all text."""

    corpora: Annotated[tuple[Text, ...], Field(min_length=1)]
    """Their names."""
    acc_norm: Annotated[bool | tuple[Text, ...], BeforeValidator(_as_list)] = False
    """Counts tasks by `acc_norm` in place of `acc`: all of them, or those listed."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        listed = self.acc_norm if isinstance(self.acc_norm, tuple) else ()
        unknown = [name for name in listed if name not in self.corpora]
        if unknown:
            cure = suggest(unknown[0], self.corpora)
            raise ValueError(f"acc_norm lists {unknown[0]!r}, which is not in the suite. {cure}")
        return self


def _as_suite(given: Any) -> Any:
    return {"corpora": _as_list(given)} if isinstance(given, str | list | tuple) else given


class Protocol(_Strict):
    """A way to cut text into windows."""

    _shorthand = "name"

    name: str = "sliding"
    """One of the nine protocols."""
    context: Contexts | None = None
    """Tokens in a window, or a list. The default is the protocol's, capped at the model's limit."""
    stride: Strides | None = None
    """Tokens between windows of `sliding` and `hf`, or a list. The default is half the context."""
    max_windows: Count | None = None
    """Keeps the first windows."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name not in RULES:
            raise ValueError(f"unknown protocol {self.name!r}. {suggest(self.name, RULES)}")
        # Each context and each stride must have a partner.
        contexts = _listed(self.context)
        strides = _listed(self.stride)
        RULES[self.name].check_stride(strides[-1], contexts[-1])
        RULES[self.name].check_stride(strides[0], contexts[0])
        return self


class Setting(NamedTuple):
    context: int | None
    stride: int | None


def settings_of(protocol: Protocol) -> list[Setting]:
    """Pairs each context with each stride that skips no token."""
    overlap = RULES[protocol.name].overlap
    return [
        Setting(context, stride)
        for context in _listed(protocol.context)
        for stride in _listed(protocol.stride)
        if not (context and stride and stride > context - overlap)
    ]


def _listed(numbers: int | tuple[int, ...] | None) -> Sequence[int | None]:
    return sorted(set(numbers)) if isinstance(numbers, tuple) else [numbers]


class Limits(_Strict):
    """How far a candidate may be from the reference. None sets no limit."""

    max_ppl_ratio: Positive | None = None
    """The candidate's perplexity divided by the reference's."""
    max_kld: Positive | None = None
    """The mean KL divergence, in nats."""
    min_top1_agreement: Annotated[float, Field(gt=0, lt=1), BeforeValidator(no_bool)] | None = None
    """The lowest share of positions where both models have the same most likely token."""


class Gate(Limits):
    """Compares each of a job's models with a reference."""

    _shorthand = "reference"

    reference: Model
    """The original model, with which each candidate is compared."""
    max_ppl_ratio: Positive | None = 1.02
    """The limit on the candidate's perplexity divided by the reference's."""
    max_kld: Positive | None = 0.05
    """The limit on the mean KL divergence, in nats."""
    max_acc_drop: Precision | None = None
    """On a task, the accuracy that a candidate may lose: 0.01 is one point."""
    domains: dict[str, Limits] = {}
    """Limits on domains, by name. Those under `*` apply to any domain that has none of its own."""
    each_domain: bool = False
    """Applies the overall limits to each domain too, in place of those under `*`."""
    noise_floor: bool = False
    """Also scores the reference again, as a candidate without a verdict."""
    early_stop: bool = False
    """Stops scoring a candidate once its verdict is clear."""
    cache_types: Annotated[tuple[Text, ...], BeforeValidator(_as_list)] = ()
    """Tries each GGUF candidate with each of these types of KV cache, such as f16, q8_0, q4_0."""
    max_generated_tokens: Annotated[Count, Field(le=10**6)] = 8192
    """The most tokens that a server generates on each corpus, for its sampled KLD."""

    @field_validator("cache_types")
    @classmethod
    def _each_once(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name.lower() for name in given))

    @model_validator(mode="after")
    def _limit_each_domain(self) -> Self:
        """A default stays a default there, since a server's gate passes over some of those."""
        if self.each_domain:
            limits = self.model_dump(include=set(Limits.model_fields))
            asked = self.model_fields_set & limits.keys()
            self.domains[EACH_DOMAIN] = Limits.model_construct(asked, **limits)
        return self

    @model_validator(mode="after")
    def _check_some_limit(self) -> Self:
        every = self, *self.domains.values()
        is_limited = any(getattr(limits, key) for limits in every for key in Limits.model_fields)
        if self.max_acc_drop and self.early_stop:
            raise ValueError("a limit on accuracy needs every question. Remove early_stop.")
        if not (is_limited or self.max_acc_drop):
            raise ValueError("a gate without a limit would pass anything. Set one.")
        return self


class Watch(_Strict):
    """What counts as a regression, and where to report one."""

    min_change: Annotated[float, Field(ge=0, lt=1), BeforeValidator(no_bool)] = 0.01
    """The smallest rise in perplexity that counts: 0.01 is 1%."""
    baseline: Text | None = None
    """The name of a model, or the id of a result, with which to compare every new result."""
    fail_on_regression: bool = False
    """Makes a regression end the command with status 3."""
    webhook_env: Variable | None = None
    """The environment variable that holds the URL to which the summary is posted."""


class Job(_Strict):
    """Models × corpora × protocols. Each combination is one evaluation."""

    models: Annotated[tuple[Model, ...], Field(min_length=1)]
    """The models to score."""
    corpora: Annotated[tuple[Corpus, ...], Field(min_length=1)]
    """The text to score them on."""
    protocols: Annotated[tuple[Protocol, ...], Field(min_length=1)] = (Protocol(),)
    """The ways to cut it into windows."""
    suites: dict[Text, Annotated[Suite, BeforeValidator(_as_suite, Suite | list[str])]] = {}
    """Sets of its corpora, by name, that get one score each."""
    gate: Gate | None = None
    """Makes the models candidates, and gives each a verdict."""
    watch: Watch = Watch()
    """How new results are compared with earlier ones."""
    track: tuple[TrackerName, ...] = ()
    """Dashboards to which each result is logged, once, at its step."""
    name: Text | None = None
    """What the `runs` table calls the job. The default is its file's name."""
    engine: EngineName = "auto"
    """`auto` takes vLLM, or for GGUF llama-cpp, where it is installed and able, else torch."""
    dtype: Dtype = "auto"
    """`auto` is float32 on a CPU and the model's own on a GPU."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs where the cluster has any."""
    executor: ExecutorName = "auto"
    """`auto` scores a short job for one torch worker in this process, and any other on Ray."""
    workers: Count | None = None
    """Workers at one time. The default is as many as the cluster holds."""
    threads: Count | None = None
    """CPU threads of each worker."""
    address: Text | None = None
    """The Ray cluster to join. Without one, the job runs on this machine."""
    out: Text = DEFAULT_OUT
    """The folder or URL of the store."""
    keep_tokens: bool = False
    """Also stores every token's loss."""
    baselines: bool = False
    """Also measures unigram and bigram models, and gzip, xz and zstd, on the same text."""
    confidence: bool = False
    """Also measures entropy, top-1 accuracy, temperatures and the spread of the loss."""
    temperatures: Annotated[tuple[Temperature, ...], Field(max_length=32)] = ()
    """Temperatures to try in addition to the defaults. It implies `confidence`."""
    patience: Annotated[float, Field(ge=0), BeforeValidator(no_bool)] = 600
    """Seconds to wait for Ray to start, for a large enough node, or for the store or a server."""
    checkpoint_cache_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 200
    """The size limit of each node's cache of downloaded, converted and merged checkpoints."""

    @field_validator("models", "corpora", "protocols", "track", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, given: Any) -> Any:
        is_one = isinstance(given, str | dict | os.PathLike | _Strict) or is_table(given)
        return [given] if is_one or callable(given) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gate and self.gate.domains and not any(map(has_domains, self.corpora)):
            raise ValueError("the gate limits domains, but no corpus has any. Set domain_field.")
        if self.executor == "local" and (self.address or (self.workers or 1) > 1):
            raise ValueError(
                "the local executor is one worker in this process. Remove 'address' and 'workers', "
                "or use the executor ray."
            )
        if self.gate and temperatures_of(self):
            raise ValueError(
                "a gate does not measure confidence. Ask for that in a job of its own."
            )
        count = len(self.models) * evaluations_per_model(self)
        if count > MAX_EVALUATIONS:
            raise ValueError(
                f"the job has {count:,} evaluations, and may have {MAX_EVALUATIONS:,}. Divide it."
            )
        return self


def evaluations_per_model(job: Job) -> int:
    return len(job.corpora) * sum(len(settings_of(protocol)) for protocol in job.protocols)


def temperatures_of(job: Job) -> set[float]:
    """Returns none unless the job asks for confidence."""
    return {*USUAL_TEMPERATURES, *job.temperatures} if job.confidence or job.temperatures else set()

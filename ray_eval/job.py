"""What to evaluate. One description serves the YAML file, the flags and the Python API."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from ray_eval.engines import options
from ray_eval.errors import suggest
from ray_eval.windows import RULES

DEFAULT_OUT = "ray-eval-out"

EngineName = Literal["auto", "vllm", "torch"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**62)]


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):  # YAML reads `off` so, and pydantic would take it for a number
        raise ValueError("expected a number, or null for no limit.")
    return value


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_no_bool)]
Text = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]


class _Strict(BaseModel):
    # A job can hold a URL with a password in it, which an error must not repeat.
    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, hide_input_in_errors=True
    )
    _shorthand: ClassVar[str | None] = None  # the key that a bare string stands for

    @model_validator(mode="before")
    @classmethod
    def _expand_and_check_keys(cls, given: Any) -> Any:
        if cls._shorthand and isinstance(given, str | os.PathLike):
            return {cls._shorthand: given}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggest(str(key), cls.model_fields)}")
        return given


class Model(_Strict):
    """A causal language model in Transformers' format, or a GGUF file."""

    _shorthand = "source"

    source: Text
    """A hub name with an optional @revision, or the path or URL of a folder or GGUF file."""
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
    """Arguments for the engine, under vLLM's names."""
    trust_remote_code: bool = False
    """Lets the Python files that come with the model run."""

    @field_validator("engine_options")
    @classmethod
    def _check_options(cls, given: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if fault := options.fault(given):
            raise ValueError(fault)
        return given


class Corpus(_Strict):
    """Documents in plain text, JSON Lines or Parquet."""

    _shorthand = "source"

    source: Text
    """A file, a folder or a glob, on disk or as an s3:// or gs:// URL."""
    name: Text | None = None
    """What the results call it. The default is the last part of the source."""
    text_field: Text = "text"
    """The field that holds the text. A dot goes into a nested record."""
    id_field: Text | None = None
    """The field that names a document. The default is `id` where there is one."""
    domain_field: Text | None = None
    """The field by which results are broken down."""
    max_documents: Count | None = None
    """Keeps the first records, empty ones included."""


class Protocol(_Strict):
    """A way to cut text into windows."""

    _shorthand = "name"

    name: str = "sliding"
    """One of the nine protocols."""
    context: Annotated[Count, Field(ge=2)] | None = None
    """Tokens in a window. The default is the protocol's, capped at the model's limit."""
    stride: Count | None = None
    """Tokens between windows, for `sliding` and `hf`. The default is half the context."""
    max_windows: Count | None = None
    """Keeps the first windows."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.name not in RULES:
            raise ValueError(f"unknown protocol {self.name!r}. {suggest(self.name, RULES)}")
        RULES[self.name].check_stride(self.stride, self.context)
        return self


class Limits(_Strict):
    """How far a candidate may be from the reference. None sets no limit."""

    max_ppl_ratio: Positive | None = None
    """Its perplexity over the reference's."""
    max_kld: Positive | None = None
    """The mean KL divergence, in nats."""
    min_top1_agreement: Annotated[float, Field(gt=0, lt=1), BeforeValidator(_no_bool)] | None = None
    """The share of positions where both put the same token first."""


class Gate(Limits):
    """Holds each of a job's models against a reference."""

    _shorthand = "reference"

    reference: Model
    """The model that the others stand in for."""
    max_ppl_ratio: Positive | None = 1.02
    max_kld: Positive | None = 0.05
    domains: dict[str, Limits] = {}
    """Limits on domains, by name. Those under `*` hold for each, unless it sets its own."""
    noise_floor: bool = False
    """Also scores the reference again, as a candidate without a verdict."""

    @model_validator(mode="after")
    def _check_some_limit(self) -> Self:
        every = self, *self.domains.values()
        if not any(getattr(limits, key) for limits in every for key in Limits.model_fields):
            raise ValueError("a gate without a limit would pass anything. Set one.")
        return self


class Job(_Strict):
    """Models × corpora × protocols. Each combination is one evaluation."""

    models: Annotated[tuple[Model, ...], Field(min_length=1)]
    """The models to score."""
    corpora: Annotated[tuple[Corpus, ...], Field(min_length=1)]
    """The text to score them on."""
    protocols: Annotated[tuple[Protocol, ...], Field(min_length=1)] = (Protocol(),)
    """The ways to cut it into windows."""
    gate: Gate | None = None
    """Makes the models candidates, and gives each a verdict."""
    engine: EngineName = "auto"
    """`auto` takes vLLM where it is installed and can serve the model, else torch."""
    dtype: Dtype = "auto"
    """`auto` is float32 on a CPU and the model's own on a GPU."""
    device: Literal["auto", "cpu", "gpu"] = "auto"
    """`auto` takes GPUs where the cluster has any."""
    workers: Count | None = None
    """Workers at one time. The default is as many as the cluster holds."""
    threads: Count | None = None
    """CPU threads of each worker."""
    address: Text | None = None
    """The Ray cluster to join. Without one, a private Ray starts on this machine."""
    out: Text = DEFAULT_OUT
    """The folder or URL of the store."""
    keep_tokens: bool = False
    """Also stores every token's loss."""
    patience: Annotated[float, Field(ge=0)] = 600
    """Seconds to wait for a node that is large enough, or for the store to work again."""
    checkpoint_cache_gb: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 200
    """The most that each node keeps of checkpoints from buckets."""

    @field_validator("models", "corpora", "protocols", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, given: Any) -> Any:
        return [given] if isinstance(given, str | dict | os.PathLike | _Strict) else given

    @model_validator(mode="after")
    def _check_domains(self) -> Self:
        if self.gate and self.gate.domains and not any(c.domain_field for c in self.corpora):
            raise ValueError("the gate limits domains, but no corpus has any. Set domain_field.")
        return self

"""What is known of a server. It holds no key, and so may be sent to other processes."""

from dataclasses import dataclass, field

from ray_eval.core.errors import BadScores

Probe = dict[str, float]
"""A server's log-probs on fixed text, by their place."""

CHANGED = "the server's model or version changed while the job ran"
_LEAST_NOISE_TOLD = 0.005


class ServerError(BadScores):
    """Asking again would not help. The message goes after the server's name."""


class Refused(ServerError):
    """The server does not take this request."""


class NotFound(Refused):
    pass


class WrongAccess(ServerError):
    """The job gives a wrong key, model name or URL."""


@dataclass(frozen=True)
class Address:
    url: str
    model: str | None
    key_variable: str | None
    concurrency: int
    patience: float


@dataclass(frozen=True)
class Snapshot:
    """What a server answered at one time, by which it is known again."""

    version: str
    probes: list[Probe]
    noise: float
    """How far its answers differed when one request was repeated."""

    @property
    def description(self) -> str:
        if self.noise < _LEAST_NOISE_TOLD:
            return self.version
        return f"{self.version}, whose answers to one request differ by {self.noise:.2g} nats"


@dataclass(frozen=True)
class Server:
    address: Address
    is_llama_cpp: bool = False
    takes_extensions: bool = True
    """Whether it takes vLLM's keys in a request, beyond OpenAI's."""
    source: str | None = None
    """Where it says that its weights are from."""
    limit: int | None = None
    """The most tokens of a prompt and its continuation."""
    vocabulary: int | None = None
    probe_ids: tuple[int, ...] = ()
    snapshot: Snapshot = field(default_factory=lambda: Snapshot("", [], 0))
    scores_prompts: bool = False
    scores_full_windows: bool = False
    """Whether a window may fill its limit, though it must generate a token."""
    why_not_sampled: str = ""
    """Why it can have no sampled KLD, if so."""

    @property
    def longest_window(self) -> int | None:
        is_full = self.scores_full_windows or not self.scores_prompts
        return self.limit - 1 if self.limit and not is_full else self.limit

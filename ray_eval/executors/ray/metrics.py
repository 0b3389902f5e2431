"""The job's figures among Ray's Prometheus metrics, where each name begins with `ray_`."""

from ray.util.metrics import Counter, Gauge


class Metrics:
    def __init__(self) -> None:
        self._tokens = Counter("eval_tokens", "Tokens scored", ("model",))
        self._shards = Counter("eval_shards_done", "Shards committed", ("model",))
        self._retries = Counter("eval_retries", "Shards handed out again", ("model", "reason"))
        self._rate = Gauge("eval_tokens_per_second", "Recent tokens per second")

    def shard_done(self, model: str, tokens: int) -> None:
        self._shards.inc(tags={"model": model})
        self._tokens.inc(tokens, {"model": model})

    def retry(self, model: str, reason: str) -> None:
        self._retries.inc(tags={"model": model, "reason": reason})

    def rate(self, tokens_per_second: float) -> None:
        self._rate.set(tokens_per_second)

"""Reads from a GGUF file's header what each layer keeps in llama.cpp's KV cache."""

from ray_eval.engines.gguf_header import Header
from ray_eval.models.kv_cache import Layer

# llama.cpp knows by the architecture that every nth layer sees the whole context. Its window
# comes second, for a file that gives none.
_SLIDING = {
    "gemma2": (2, 4096),
    "gemma3": (6, None),
    "gpt-oss": (2, None),
    "cohere2": (4, None),
    "olmo2": (4, None),
}
_IGNORE_WINDOW = ("llama", "phi3")
# Where these do not say otherwise, only every fourth layer has attention.
_DELTA_NETS = ("qwen3next", "qwen35", "qwen35moe")
# It has more rules of its own for these architectures, and for files with these keys.
_UNUSUAL = ("gemma3n", "llama4", "exaone4", "exaone-moe", "minimax-01", "graniteswitch")
_MOST_LAYERS = 4096  # a header that says more is damaged
_UNUSUAL_KEYS = ("attention.indexer.", "attention.kv_source", "attention.compress", "loop")


def cache_layers(header: Header) -> list[Layer] | None:
    """Returns the layers that keep a cache, or None if the header leaves a doubt."""
    fact = header.of_model
    count = fact("block_count")
    width = fact("embedding_length")
    is_unusual = header.architecture in _UNUSUAL or any(
        word in key.partition(".")[2]
        for key in header.metadata
        if key.startswith(f"{header.architecture}.")
        for word in _UNUSUAL_KEYS
    )
    if not (isinstance(count, int) and count <= _MOST_LAYERS) or not width or is_unusual:
        return None
    if fact("wkv.head_size"):  # RWKV has no attention
        return []

    def by_layer(key: str, default: list[int]) -> list[int]:
        value = fact(key)
        return default if value is None else value if isinstance(value, list) else [value] * count

    heads = by_layer("attention.head_count", [0] * count)
    kv_heads = by_layer("attention.head_count_kv", heads)
    interval = fact("full_attention_interval") or (4 if header.architecture in _DELTA_NETS else 1)
    is_recurrent = by_layer("attention.recurrent_layers", _all_but_every(interval, count))
    windows = _windows(header, count)
    # The last layers may draft tokens, or read the caches of earlier ones.
    own = count - (fact("nextn_predict_layers") or 0) - (fact("attention.shared_kv_layers") or 0)
    if windows is None or min(len(kv_heads), len(is_recurrent), len(windows)) < own:
        return None

    usual_length = width // max([*heads, 1])

    def length(name: str, window: int | None) -> int:
        of_sliding = window and fact(f"attention.{name}_length_swa")
        return int(of_sliding or fact(f"attention.{name}_length") or usual_length)

    has_values = not fact("attention.key_length_mla")  # latent attention keeps one vector
    return [
        Layer(n * length("key", window), n * length("value", window) * has_values, window)
        for n, window, skips in zip(kv_heads[:own], windows, is_recurrent, strict=False)
        if n and not skips
    ]


def _windows(header: Header, count: int) -> list[int | None] | None:
    every, usual_window = _SLIDING.get(header.architecture or "", (None, None))
    window = header.of_model("attention.sliding_window") or usual_window
    if not window or header.architecture in _IGNORE_WINDOW:
        return [None] * count
    pattern = header.of_model("attention.sliding_window_pattern")
    if not isinstance(pattern, list):
        if not every:  # some architectures begin each run of layers with the full one
            return None
        pattern = _all_but_every(pattern or every, count)
    return [window if slides else None for slides in pattern]


def _all_but_every(nth: int, count: int) -> list[int]:
    return [number % nth != 0 for number in range(1, count + 1)]

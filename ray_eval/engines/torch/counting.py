"""Counts the parameters that Transformers would load, whatever the engine or the quantization."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from ray_eval.engines.base import EngineSpec
from ray_eval.engines.isolation import keeping_random_state
from ray_eval.engines.parameters import count_in_gguf
from ray_eval.engines.torch.loading import class_for, config_with, source_of
from ray_eval.spec import engine_options

WAS_TIED = "tied_before_merging"
"""A key of the config of a merged model, which is always saved with a head of its own."""


def count_parameters(spec: EngineSpec) -> int | None:
    """Call it once the model is loaded, so that its files are here. A failure gives None."""
    if engine_options.is_gguf(spec.model):
        return count_in_gguf(spec.model)
    try:
        outline = _outline(spec)
        count: int = sum(weight.numel() for weight in outline.parameters())
        if _is_untied_by_files(outline, spec):
            count += outline.get_input_embeddings().weight.numel()
    except Exception as error:  # vLLM runs models that Transformers cannot build
        logging.getLogger(__name__).warning("Cannot count the parameters: %r", error)
        return None
    return count


@keeping_random_state([])
def _outline(spec: EngineSpec) -> Any:
    """Builds the architecture without its weights, and so without their quantization."""
    source = source_of(spec) | {"attn_implementation": "eager"}  # others may need a library
    config = config_with(source, spec.options.get("hf_overrides") or {})
    if type(config).__module__.startswith("vllm."):  # its defaults may not be Transformers' own
        raise ValueError("vLLM has registered a config class of its own")
    if getattr(config, WAS_TIED, False):
        config.tie_word_embeddings = True
        config.get_text_config().tie_word_embeddings = True
    auto_class = class_for(config)
    own_class = getattr(config, "auto_map", {}).get(auto_class.__name__)
    if own_class and spec.trust_remote_code:  # `from_config` would take its newest revision
        build = get_class_from_dynamic_module(own_class, spec.model, revision=spec.revision)
    else:
        build = partial(auto_class.from_config, trust_remote_code=False)
    with torch.device("meta"):
        return build(config)


def _is_untied_by_files(outline: Any, spec: EngineSpec) -> bool:
    """Transformers ignores a tie if the files hold a head that differs from the embeddings."""
    if not getattr(outline.config, "tie_word_embeddings", False):
        return False
    embeddings = outline.get_input_embeddings().weight
    every = outline.named_parameters(remove_duplicate=False)
    tied = [name for name, weight in every if weight is embeddings]
    endings = tuple(".".join(name.split(".")[-2:]) for name in tied)  # files have other prefixes
    copies = [one for one in _saved(spec, endings) if one.shape == embeddings.shape]
    return len(tied) > 1 and any(not torch.equal(copies[0], one) for one in copies[1:])


def _saved(spec: EngineSpec, endings: tuple[str, ...]) -> Iterator[Tensor]:
    config = cached_file(spec.model, "config.json", revision=spec.revision, local_files_only=True)
    folder = Path(config).parent
    files = list(folder.glob("model*.safetensors"))
    for file in files:
        with safe_open(file, "pt") as opened:
            names = opened.keys()
            yield from (opened.get_tensor(name) for name in names if name.endswith(endings))
    if not files:
        for file in folder.glob("pytorch_model*.bin"):
            tensors = load_state_dict(file)
            yield from (tensors[name] for name in tensors if name.endswith(endings))

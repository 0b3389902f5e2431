"""What the engine may ask of each of vLLM's workers, in this process or another."""

import logging
from typing import Any

import torch

from ray_eval.engines.hardware import describe_hardware
from ray_eval.engines.vllm.loading import Swapping
from ray_eval.engines.vllm.rank_errors import Noting
from ray_eval.engines.vllm.tap import Tap, separate_head, widen_logits

logging.getLogger("vllm").addHandler(Noting(logging.ERROR))


class Extension(Swapping):
    """vLLM mixes this into its worker."""

    def describe_hardware(self, device: str, width: int) -> str:
        return describe_hardware(device, torch.get_num_threads(), width)

    def widen_logits(self: Any) -> None:
        widen_logits(self.get_model(), self.model_config)

    def attach_tap(self: Any) -> bool:
        head = separate_head(self.get_model(), self.model_config)
        self.tap = head and Tap(self.get_model(), head)
        return head is not None

    def ask_tap(self: Any, method: str, *arguments: object) -> Any:
        return getattr(self.tap, method)(*arguments)

"""Has vLLM's CPU build place its ranks by Ray's GPUs, which in the tests are only numbers."""

import os
from pathlib import Path

from vllm.platforms import current_platform
from vllm.v1.executor.ray_executor_v2 import RayWorkerProc

type(current_platform).ray_device_key = "GPU"


class Rank(RayWorkerProc):
    def __init__(self, *arguments, **named):
        Path(os.environ["RANKS"], os.environ["TEST_NODE"]).touch()
        super().__init__(*arguments, **named)

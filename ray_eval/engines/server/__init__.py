"""The server engine asks a model that runs elsewhere, behind an OpenAI-compatible API."""

from collections.abc import Callable, Mapping
from typing import Any

from ray_eval.engines.base import Engine, EngineSpec
from ray_eval.engines.declaration import Declaration, Request
from ray_eval.engines.hardware import Device
from ray_eval.spec.engine_options import SERVER


class Served(Declaration):
    name = SERVER
    formats = (SERVER,)
    option_cure = "Remove it, and set it where the server is started."
    ability_cure = "a server does not give. Score the model's files for that."
    keeps_file_types = True

    @property
    def title(self) -> str:
        return "a server"

    def import_engine(self, spec: EngineSpec) -> Callable[[EngineSpec], Engine]:
        from ray_eval.engines.server.engine import ServerEngine

        return ServerEngine

    def auto_dtype(self, request: Request, device: Device) -> str:
        return "unknown"

    def cache_bytes(self, dtype: str, options: Mapping[str, Any]) -> None:
        return None


DECLARATION = Served()

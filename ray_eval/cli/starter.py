"""A job file to start from, and the JSON Schema of job files."""

import json
from importlib import resources
from pathlib import Path
from typing import Any

from ray_eval.core.errors import InputError
from ray_eval.spec.job import Corpus, Gate, Job, Model, Protocol
from ray_eval.spec.windows import RULES

SCHEMA_NAME = "job.schema.json"


def write_starter(path: Path) -> None:
    try:
        with path.open("xb") as file:
            file.write(resources.files("ray_eval.cli").joinpath("starter.yaml").read_bytes())
        path.with_name(SCHEMA_NAME).write_text(schema_text(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}. Give another path.") from None


def schema_text() -> str:
    """Returns the classes' own schema, with the short forms that a job file may use."""
    schema = Job.model_json_schema()
    kinds = schema["$defs"]
    keys = schema["properties"]
    kinds["Protocol"]["properties"]["name"]["enum"] = list(RULES)
    for kind in Model, Corpus, Protocol, Gate:
        bare: dict[str, Any] = {"enum": list(RULES)} if kind is Protocol else {"type": "string"}
        kinds[kind.__name__] = {"anyOf": [bare, kinds[kind.__name__]]}
    for name in "models", "corpora", "protocols":
        listed = {"type": "array", "items": keys[name]["items"], "minItems": 1}
        keys[name] = {"description": keys[name]["description"], "anyOf": [listed, listed["items"]]}
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json.dumps(dialect | schema, indent=1, ensure_ascii=False) + "\n"

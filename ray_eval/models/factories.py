"""Finds out what a user's factory makes, by calling it once."""

import json
import sys
import uuid
from dataclasses import asdict, replace
from pathlib import Path

from ray_eval.core.errors import BrokenModel, InputError, summarize
from ray_eval.core.fingerprints import digest, remembered
from ray_eval.engines.factories import Factory, OwnModel
from ray_eval.models.cache import CheckpointCache
from ray_eval.models.scripts import IMPORTING, hashed
from ray_eval.models.sources import FolderSource, NoSource
from ray_eval.spec.job import Model, factory_name


def describe(model: Model, files: FolderSource | NoSource, cache: CheckpointCache) -> OwnModel:
    factory = _factory(model)
    try:
        code = factory.code()
    except (ModuleNotFoundError, SyntaxError) as error:
        raise InputError(
            f"Cannot import {factory.name} ({summarize(error)}). Put its module beside the job "
            "file, or name its folder with the model's 'code' key."
        ) from None

    # Its code may lead beyond its own modules, as to a file of settings.
    scripts = () if factory.pickled else cache.scripts.of_factory(factory)
    used = tuple(checksum for _, checksum in scripts)
    if not factory.pickled:
        own_modules = hashed(file.resolve() for file in factory.files() if file.is_file())
        factory = replace(factory, hashed=(*own_modules, *scripts))

    def call_factory() -> str:
        from ray_eval.engines.torch import module

        try:
            with IMPORTING, cache.hold(files) as (checkpoint, _):
                found = module.describe(factory, checkpoint)
        except Exception as error:  # the user's code may raise anything
            raise BrokenModel(f"{files}: its factory failed: {summarize(error)}") from error
        return json.dumps(asdict(found) | {"factory": None})

    if isinstance(files, FolderSource) and not factory.pickled:
        description = remembered("factories", [code, used, files.fingerprint], call_factory)
    else:  # a closure, or a function that is given no file, may find its weights anywhere
        description = call_factory()
    own = OwnModel(**json.loads(description) | {"factory": factory})
    return replace(own, scripts=used)


def fingerprint_of(own: OwnModel, files: FolderSource | NoSource) -> str:
    if own.factory.pickled:  # no file says what a function in memory does, so it is always new
        return uuid.uuid4().hex
    # A checkpoint may hold settings beside its weights.
    checkpoint = files.fingerprint if isinstance(files, FolderSource) else None
    return digest([own.weights, own.code, checkpoint, *own.scripts])


def _factory(model: Model) -> Factory:
    if isinstance(model.factory, str):
        return Factory(model.factory, (str(Path(model.code or ".").absolute()),))
    import cloudpickle

    name = factory_name(model.factory)
    try:
        pickled = cloudpickle.dumps(model.factory)
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to a worker ({summarize(error)}). Put it in a module, and "
            "name it as 'module:function'."
        ) from None
    return Factory(name, tuple(str(Path(folder).absolute()) for folder in sys.path), pickled)

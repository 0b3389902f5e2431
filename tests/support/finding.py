"""Finds models as a job would, for tests that go no further."""

import math
from functools import partial

from ray_eval.core.files import Location
from ray_eval.models import finding, fleet
from ray_eval.models.cache import CheckpointCache
from ray_eval.steps import resolve
from ray_eval.store.cache import outline_folder


def find_checkpoint(model):
    return finding.find_checkpoint(model, CheckpointCache(math.inf), outlines=None)


def expand(job):
    return resolve.expand(job, CheckpointCache(1))[:2]


def find_fleet(job):
    return fleet.find_fleet(
        job, CheckpointCache(1), partial(outline_folder, Location.parse(job.out))
    )

"""A user's program, which a type checker must be able to follow into the package."""

from typing import assert_type

import polars as pl

import ray_eval

assert_type(ray_eval.run("job.yaml"), pl.DataFrame)
assert_type(ray_eval.open().results, pl.LazyFrame)

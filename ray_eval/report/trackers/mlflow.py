"""Logs to MLflow through a client of its own, so that the caller's active run is left alone."""

import os
from collections.abc import Sequence

import mlflow
from mlflow.entities import Metric

from ray_eval.core.patching import environment
from ray_eval.report.trackers.points import Point, Tracker
from ray_eval.store.store import Store

_KEY = "ray_eval_run"
# By default it would try a server that is down for minutes, while the GPUs wait.
_WAITS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}


class Mlflow(Tracker):
    def __init__(self, store: Store) -> None:
        self._experiment = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "ray-eval"
        self.destination = mlflow.get_tracking_uri(), self._experiment
        self._client = mlflow.MlflowClient()
        self._runs: dict[str, str] = {}

    def log(self, run: str, key: str, points: Sequence[Point]) -> None:
        metrics = [
            Metric(name, value, int(made.timestamp() * 1000), step)
            for step, made, values in points
            for name, value in values.items()
        ]
        with environment({name: os.environ.get(name, value) for name, value in _WAITS.items()}):
            self._runs[key] = self._runs.get(key) or self._find(run, key)
            self._client.log_batch(self._runs[key], metrics, synchronous=True)
            self._client.set_terminated(self._runs[key])

    def _find(self, run: str, key: str) -> str:
        client, name = self._client, self._experiment
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        found = client.search_runs([experiment], f"tags.{_KEY} = '{key}'", max_results=1)
        made = found[0] if found else client.create_run(experiment, tags={_KEY: key}, run_name=run)
        return str(made.info.run_id)

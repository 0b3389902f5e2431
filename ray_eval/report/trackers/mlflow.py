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
            Metric(name, value, int(created_at.timestamp() * 1000), step)
            for step, created_at, values in points
            for name, value in values.items()
        ]
        with environment({name: os.environ.get(name, value) for name, value in _WAITS.items()}):
            if key not in self._runs:
                self._runs[key] = self._find_or_create(run, key)
            self._client.log_batch(self._runs[key], metrics, synchronous=True)
            self._client.set_terminated(self._runs[key])

    def _find_or_create(self, run: str, key: str) -> str:
        client = self._client
        existing = client.get_experiment_by_name(self._experiment)
        if existing:
            experiment = existing.experiment_id
        else:
            experiment = client.create_experiment(self._experiment)
        runs = client.search_runs([experiment], f"tags.{_KEY} = '{key}'", max_results=1)
        if runs:
            return str(runs[0].info.run_id)
        return str(client.create_run(experiment, tags={_KEY: key}, run_name=run).info.run_id)

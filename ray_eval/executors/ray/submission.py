"""Sends a job through Ray's Jobs API, and follows it there."""

import asyncio
import logging
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import yaml
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from ray_eval.core.errors import EvaluationError, InputError, summarize
from ray_eval.core.files import Location
from ray_eval.core.patching import environment
from ray_eval.executors.ray.session import own_code
from ray_eval.spec.job import DEFAULT_OUT, Job, is_of_lm_eval, is_on_hub, is_served
from ray_eval.spec.job_file import gate_as_given

MAX_SENT_BYTES = 64 * 2**20  # Ray caps an upload at 100 MiB
_RECONNECTS = 10


class Head:
    """A cluster's dashboard, which serves the Jobs API."""

    def __init__(self, address: str) -> None:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or "@" in url.netloc:
            raise InputError(
                "submit takes the dashboard's URL, such as http://HEAD:8265, and the token in "
                "RAY_AUTH_TOKEN."
            )
        self._address = address.rstrip("/")
        logging.disable(logging.INFO)  # Ray's client tells of each upload and connection
        # Ray lets either of these override the address that it is given.
        with self._reaching(), environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
            self._client = JobSubmissionClient(self._address)

    def submit(self, job: Job, *, rescore: bool = False) -> str:
        """Returns the submission's id. This package goes along, and so do small corpus files."""
        if job.out == DEFAULT_OUT:
            raise InputError(
                "A submitted job needs a store that outlasts it. Set 'out' or --out to a bucket, "
                "or to a folder that every node mounts."
            )
        if job.executor == "local":
            raise InputError("A submitted job runs on Ray. Remove 'executor: local'.")
        entrypoint = "python -m ray_eval run job.yaml --address auto"
        if rescore:
            entrypoint += " --rescore"
        with tempfile.TemporaryDirectory() as folder, self._reaching():
            _pack(job, Path(folder))
            # The dashboard shows the entrypoint and this environment, so neither has the job in it.
            return self._client.submit_job(
                entrypoint=entrypoint,
                submission_id=f"ray-eval-{secrets.token_hex(6)}",
                runtime_env={"working_dir": folder, **own_code()},
            )

    def follow(self, submission: str) -> int:
        """Copies the log to standard output, from its start, and returns the job's exit status."""
        self.status(submission)
        shown = 0
        failures = 0

        async def copy_log() -> None:
            nonlocal shown, failures
            read = 0
            async for text in self._client.tail_job_logs(submission):
                print(text[max(shown - read, 0) :], end="", flush=True)
                read += len(text)
                if read > shown:
                    shown = read
                    failures = 0

        while True:
            try:
                asyncio.run(copy_log())
                info = self._client.get_job_info(submission)
                if info.status.is_terminal():
                    break
            except (OSError, RuntimeError, aiohttp.ClientError) as error:
                failures += 1
                if failures > _RECONNECTS:
                    raise EvaluationError(
                        f"Lost touch with {self._address} ({summarize(error)}). The job may still "
                        f"run: follow it with --attach {submission}."
                    ) from None
            time.sleep(min(2**failures, 30))
        if info.status == JobStatus.SUCCEEDED:
            return 0
        if info.status == JobStatus.STOPPED or not info.driver_exit_code:
            print(f"{submission} {info.status.lower()}: {info.message}", file=sys.stderr)
            return 1
        return info.driver_exit_code if info.driver_exit_code > 0 else 128 - info.driver_exit_code

    def status(self, submission: str) -> str:
        with self._reaching():
            known = {job.submission_id: job for job in self._client.list_jobs()}
        if submission not in known:
            raise InputError(f"{self._address} has no job {submission!r}. Check the id.")
        info = known[submission]
        code = f" with exit status {info.driver_exit_code}" if info.driver_exit_code else ""
        return f"{info.status.lower()}{code}"

    def stop(self, submission: str) -> bool:
        """Returns whether it was still running."""
        self.status(submission)
        with self._reaching():
            return self._client.stop_job(submission)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"{self._address} did not accept the token. Set RAY_AUTH_TOKEN to the cluster's."
            ) from None
        except (OSError, RuntimeError) as error:
            raise InputError(
                f"Cannot use Ray's Jobs API at {self._address} ({summarize(error)}). Check the URL."
            ) from None


def _pack(job: Job, folder: Path) -> None:
    """Writes the job file, beside copies of the corpus files that are here and are small."""
    described: dict[str, Any] = job.model_dump(mode="json", exclude_defaults=True)
    if job.gate:
        described["gate"] = gate_as_given(job, "json")
    described["out"] = Location.parse(job.out).url
    models = [*job.models, job.gate.reference] if job.gate else job.models
    for model in models:
        for source in model.source, model.tokenizer, model.base:
            if source and not (source == model.source and is_served(model)):
                Location.parse(source)  # a URL with a password in it must not leave this machine
    room = MAX_SENT_BYTES
    for number, (given, corpus) in enumerate(zip(job.corpora, described["corpora"], strict=True)):
        keys = ["exclude_ids", "shots_from"]
        if is_of_lm_eval(given):  # whose defaults are not the usual ones
            corpus |= {"shots": given.shots, "seed": given.seed}
        elif not is_on_hub(given):
            keys.append("source")
        for key in keys:
            if not isinstance(corpus.get(key), str):
                continue
            file = Location.parse(corpus[key])
            size = file.size() if file.is_local else None
            if size is None or size > room:
                continue
            room -= size
            # Its folder's name may be its domain.
            copy = Path(f"{key}-{number}", file.parent.name, file.name)
            (folder / copy.parent).mkdir(parents=True)
            shutil.copyfile(file.path, folder / copy)
            corpus[key] = str(copy)
    (folder / "job.yaml").write_text(yaml.safe_dump(described))

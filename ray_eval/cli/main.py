"""The commands. Each imports what it needs, so that --help answers at once."""

import contextlib
import functools
import json
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ray_eval.cli.flags import Json, Out, Rescore, Verbose, takes_job
from ray_eval.errors import EvaluationError, InputError, printable

if TYPE_CHECKING:
    from ray_eval.job import Job

app = typer.Typer(
    help="Measure how well language models predict text.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _command(function: Callable[..., None]) -> None:
    """Registers a command whose errors become a message and an exit status."""

    @functools.wraps(function)
    def guarded(**arguments: Any) -> None:
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # for ASCII locales
        try:
            function(**arguments)
        except (InputError, EvaluationError) as error:
            print(f"Error: {printable(str(error))}", file=sys.stderr)
            raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
        except (KeyboardInterrupt, SystemExit) as stop:  # the second comes of SIGTERM
            print("Interrupted. Running the job again resumes.", file=sys.stderr)
            number = signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT
            raise typer.Exit(128 + number) from None

    app.command()(guarded)


@_command
@takes_job
def run(
    job: "Job",
    rescore: Rescore = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score models on corpora. Running it again resumes, and scores nothing twice."""
    from ray_eval import pipeline

    failure = None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Ray prints its workers' logs
            results = pipeline.run(job, rescore=rescore, verbose=verbose)
    except EvaluationError as error:
        if error.results is None:
            raise
        results, failure = error.results, error
    _print_results(results.to_dicts(), job.out, as_json)
    if len(results) and not as_json:
        files = json.dumps(f"{job.out.rstrip('/')}/results/**/*.parquet", ensure_ascii=False)
        print(f"Read it back with polars:\n  pl.scan_parquet({files}).collect()")
    if failure:
        raise failure


@_command
@takes_job
def plan(job: "Job", as_json: Json = False, verbose: Verbose = False) -> None:
    """Print what would be scored, in windows and tokens, without loading weights."""
    from ray_eval import pipeline
    from ray_eval.report.terminal import print_plan

    with contextlib.redirect_stdout(sys.stderr):
        rows = pipeline.plan(job, verbose=verbose)
    (_print_json if as_json else print_plan)(rows)


@_command
def show(
    which: Annotated[
        str | None,
        typer.Argument(metavar="[ID_OR_MODEL]", help="Show these alone, with all their columns."),
    ] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Print stored results."""
    from ray_eval.errors import suggest
    from ray_eval.job import DEFAULT_OUT
    from ray_eval.store import reading

    out = out or DEFAULT_OUT
    order = "corpus", "protocol", "context", "stride", "model", "created_at"
    stored = reading.open(out).results.sort(order).collect().to_dicts()
    rows = [
        r
        for r in stored
        if not which or r["model"] == which or r["evaluation_id"].startswith(which)
    ]
    if which and not rows:
        cure = suggest(which, {row["model"] for row in stored}) if stored else "It is empty."
        raise InputError(f"{out} has no evaluation or model {which!r}. {cure}")
    if not rows and not as_json:
        print(f"{out} has no finished evaluation yet.")
    _print_results(rows, out, as_json, whole=bool(which))


def _by_id(text: str) -> Any:
    return typer.Option(metavar="ID", help=text, show_default=False)


@_command
def submit(
    address: Annotated[
        str, typer.Option(metavar="URL", help="The dashboard. Its token goes in RAY_AUTH_TOKEN.")
    ],
    job_file: Annotated[Path | None, typer.Argument(metavar="[JOB.yaml]")] = None,
    out: Out = None,
    rescore: Rescore = False,
    detach: Annotated[bool, typer.Option("--detach", help="Print its id, and return.")] = False,
    attach: Annotated[str | None, _by_id("Follow a job that was submitted before.")] = None,
    status: Annotated[str | None, _by_id("Print a job's status.")] = None,
    stop: Annotated[str | None, _by_id("Stop a job. Submitting it again resumes.")] = None,
) -> None:
    """Send a job to a cluster, follow its log, and return its exit status."""
    from ray_eval.jobfile import read_job

    if sum(map(bool, (job_file, attach, status, stop))) != 1:
        raise InputError("Give one of a job file, --attach, --status and --stop.")
    job = read_job(job_file) if job_file else None

    from ray_eval.cluster.submission import Head

    head = Head(address)
    if job:
        submission = head.submit(job.model_copy(update={"out": out or job.out}), rescore=rescore)
        print(submission, flush=True)
        attach = None if detach else submission
    if status:
        print(head.status(status))
    if stop:
        print("stopping" if head.stop(stop) else "it had ended already")
    if attach:
        try:
            raise typer.Exit(head.follow(attach))
        except KeyboardInterrupt:
            print(f"The job runs on. Use --attach or --stop with {attach}.", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT) from None


def _print_results(
    rows: list[dict[str, Any]], out: str, as_json: bool, whole: bool = False
) -> None:
    import polars as pl

    from ray_eval.report.terminal import print_results
    from ray_eval.store import reading

    if as_json:
        _print_json(rows)
        return
    ids = [row["evaluation_id"] for row in rows if row["domain_field"]]
    domains = reading.open(out).domains.filter(pl.col("evaluation_id").is_in(ids)) if ids else None
    print_results(rows, [] if domains is None else domains.collect().to_dicts(), whole=whole)


def _print_json(rows: Sequence[dict[str, Any]]) -> None:
    print(json.dumps(rows, indent=2, allow_nan=False, default=lambda moment: moment.isoformat()))

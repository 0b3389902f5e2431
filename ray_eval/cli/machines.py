"""The commands about the machines that a job runs on."""

import json
import math
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ray_eval.cli.flags import Json, Out, Rescore, Verbose
from ray_eval.core.errors import InputError


def _by_id(text: str) -> Any:
    return typer.Option(metavar="ID", help=text, show_default=False)


def submit(
    address: Annotated[
        str, typer.Option(metavar="URL", help="Ray's dashboard. Set RAY_AUTH_TOKEN to its token.")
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
    from ray_eval.spec.job_file import read_job

    if len([given for given in (job_file, attach, status, stop) if given]) != 1:
        raise InputError("Give one of a job file, --attach, --status and --stop.")
    job = read_job(job_file) if job_file else None

    from ray_eval.executors.ray.submission import Head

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
            print(f"The job continues. Use --attach or --stop with {attach}.", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT) from None


def check(
    model: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE", help="Check this model, and not tiny ones.", show_default=False
        ),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the model's own code run.")
    ] = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare each engine and dtype on this machine with Transformers. Exits with 1 on an error."""
    from ray_eval.check.run import check
    from ray_eval.report.checks import check_report, has_passed
    from ray_eval.report.drawing import print_blocks

    rows = check(
        model, trust_remote_code, verbose, lambda s: print(f"Running {s}", file=sys.stderr)
    )
    if as_json:
        finite = [{k: None if v == math.inf else v for k, v in row.items()} for row in rows]
        print(json.dumps(finite, indent=2))
    else:
        print_blocks(check_report(rows))
    raise typer.Exit(0 if has_passed(rows) else 1)


COMMANDS = submit, check

"""Defines the commands. Each imports what it needs, so that --help answers at once."""

import contextlib
import functools
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ray_eval.cli import machines
from ray_eval.cli.flags import (
    Address,
    Command,
    Json,
    Out,
    Rescore,
    Verbose,
    takes_corpus,
    takes_job,
)
from ray_eval.core.errors import EvaluationError, InputError, printable

if TYPE_CHECKING:
    from ray_eval.pipeline.conclusion import Conclusion
    from ray_eval.spec.job import Job
    from ray_eval.store.store import Store

_TEXT_FIELDS = "text_field", "prompt_field", "input_field", "completion_field", "messages_field"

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
            if isinstance(stop.__context__, BrokenPipeError):
                raise  # Rich exits so when the reader, such as `head`, has left
            print("Interrupted. Running the job again resumes.", file=sys.stderr)
            number = signal.SIGTERM if isinstance(stop, SystemExit) else signal.SIGINT
            raise typer.Exit(128 + number) from None

    app.command(cls=Command)(guarded)


def _file(text: str) -> Any:
    return typer.Option(metavar="FILE", help=text, show_default=False)


@_command
@takes_job(with_gate=False)
def run(
    job: "Job",
    markdown: Annotated[Path | None, _file("Also write the run's summary here.")] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep watching, and score each new checkpoint.")
    ] = False,
    launch_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="A scheduler's id for this job, the same in each retry. A retry then fails on the "
            "regressions that an earlier attempt found.",
        ),
    ] = None,
    rescore: Rescore = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Score models on corpora. Running it again resumes, and scores nothing twice."""
    from ray_eval.cli import printing

    if launch_id == "LAUNCH":  # all launches would be one, and fail on its first regression
        raise InputError(
            "The launch id is still LAUNCH. Replace it whenever you apply the manifest."
        )
    if markdown:  # this finds a bad path early, and leaves no earlier night there
        printing.write_file(markdown, "The run ended without a summary. See its log.\n")

    def print_run(ended: "Conclusion") -> None:
        if markdown:
            printing.write_file(markdown, ended.summary)
        if as_json:
            printing.print_json(ended.results)
        elif job.gate:
            printing.print_gate(ended, job.out)
        elif ended.results or ended.findings.opening:
            printing.print_run(ended, job.out, follow)

    if follow:
        _follow(job, rescore, verbose, print_run, launch_id)
    ended = _run_job(job, rescore, verbose, launch_id)
    print_run(ended)
    _exit(ended, job)


@_command
@takes_job(with_gate=True)
def gate(
    job: "Job",
    markdown: Annotated[Path | None, _file("Also write a summary for a pull request.")] = None,
    junit: Annotated[Path | None, _file("Also write the verdicts as JUnit XML.")] = None,
    rescore: Rescore = False,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Compare candidates with a reference. Exits with 3 if one fails, and 4 if inconclusive."""
    from ray_eval.cli import printing
    from ray_eval.pipeline.conclusion import Conclusion
    from ray_eval.pipeline.run import with_gate

    job = with_gate(job)
    # This finds a bad path early, and leaves no earlier verdict there if the gate is cut off.
    unfinished = Conclusion([], [], "the gate failed: it ended without a verdict. See its log.")
    printing.write_verdicts(unfinished, job.out, markdown, junit)
    ended = _run_job(job, rescore, verbose)
    printing.write_verdicts(ended, job.out, markdown, junit)
    if as_json:
        printing.print_json(ended.comparisons)
    else:
        printing.print_gate(ended, job.out)
    _exit(ended, job)


@_command
def compare(
    a: Annotated[
        str,
        typer.Argument(metavar="A", help="A model's name, an evaluation's id, a run or a recipe."),
    ],
    b: Annotated[str, typer.Argument(metavar="B", help="The one to compare with it.")],
    step: Annotated[
        int | None,
        typer.Option(metavar="N", help="Where to compare recipes. Default: the last common step."),
    ] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Compare two stored models, or two recipes over their runs. Nothing is scored."""
    from ray_eval.analysis.compare_names import compare_names
    from ray_eval.cli.printing import print_json
    from ray_eval.report.comparisons import compare_report
    from ray_eval.report.drawing import print_blocks

    with _reading(out) as store:
        comparisons = compare_names(a, b, store, step)
        if as_json:
            print_json(comparisons)
        else:
            print_blocks(compare_report(comparisons, store))


@_command
@takes_job(with_gate=True)
def plan(job: "Job", as_json: Json = False, verbose: Verbose = False) -> None:
    """Print what would be scored and stored, and its cost, without loading weights."""
    from ray_eval.cli.printing import print_json
    from ray_eval.pipeline.dry_run import dry_run
    from ray_eval.report.costs import plan_report
    from ray_eval.report.drawing import print_blocks

    with contextlib.redirect_stdout(sys.stderr):
        rows = dry_run(job, verbose=verbose)
    if as_json:
        print_json(rows)
    else:
        print_blocks(plan_report(rows))


@_command
def show(
    which: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID_OR_MODEL]", help="Show only these, with all their columns and verdicts."
        ),
    ] = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Print what the last run found, and the stored results."""
    from ray_eval.cli import printing
    from ray_eval.core.errors import suggest
    from ray_eval.report.stored.last_runs import verdicts_on
    from ray_eval.report.stored.selection import Selection
    from ray_eval.store.records import ViewedResult
    from ray_eval.store.scanning import scan
    from ray_eval.store.views import with_earlier_text

    order = "corpus", "protocol", "context", "stride", "model", "created_at"
    with _reading(out) as store:
        rows = with_earlier_text(scan(store, "results").sort(order).collect())
        verdicts = verdicts_on(which, Selection(store)) if which else []
        if which:
            models = set(rows["model"])
            is_named = (rows["model"] == which) | rows["evaluation_id"].str.starts_with(which)
            rows = rows.filter(is_named)
            if rows.is_empty() and not verdicts:
                cure = suggest(which, models) if models else "It is empty."
                raise InputError(f"{_or_default(out)} has no evaluation or model {which!r}. {cure}")
        if as_json:
            printing.print_json(rows.to_dicts())
        elif which:
            printing.print_model(ViewedResult.from_frame(rows), verdicts, store)
        else:
            printing.print_store(ViewedResult.from_frame(rows), store, _or_default(out))


@_command
def query(
    sql: Annotated[str, typer.Argument(metavar="SQL", help='Such as "SELECT * FROM leaderboard".')],
    out: Out = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
    as_json: Json = False,
) -> None:
    """Query the stored tables and views with SQL."""
    from ray_eval.analysis import query
    from ray_eval.cli import printing

    if as_csv and as_json:
        raise InputError("--csv and --json cannot be combined. Give one.")
    rows = query.query(sql, _open(out))
    if as_csv:
        sys.stdout.buffer.write(query.as_csv(rows).encode())
    elif as_json:
        printing.print_json(rows.to_dicts())
    else:
        printing.print_frame(rows)


@_command
def report(out: Out = None) -> None:
    """Write report.html into the store: one file, which opens with no network."""
    from ray_eval.report.page.writing import page_of

    with _reading(out) as store:
        print(f"Wrote {store.write_report(page_of(store))}")


@_command
@takes_corpus
def overlap(
    reading: dict[str, Any],
    corpus: Annotated[str, typer.Option(metavar="PATH", help="The test set.")],
    train: Annotated[list[str], typer.Option(metavar="PATH...", help="The training text.")],
    train_text_field: Annotated[
        str | None, typer.Option(metavar="NAME", help="Default: the test set's fields.")
    ] = None,
    train_format: Annotated[str | None, typer.Option(metavar="NAME", help="As --format.")] = None,
    train_encoding: Annotated[str, typer.Option(metavar="NAME", help="As --encoding.")] = "utf-8",
    train_skip_broken: Annotated[
        bool, typer.Option("--train-skip-broken", help="Skip broken training records.")
    ] = False,
    ngram: Annotated[int, typer.Option(metavar="N", help="Words that must match.")] = 13,
    max_share: Annotated[
        float, typer.Option(metavar="SHARE", help="Flag a document whose overlap is above this.")
    ] = 0.2,
    address: Address = None,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Find test documents that are duplicates, or that appear in the training text."""
    from ray_eval.cli import printing
    from ray_eval.pipeline.overlap import overlap

    out = _or_default(out)
    if train_text_field:
        train_reading: dict[str, Any] = {"text_field": train_text_field}
    else:
        train_reading = {key: reading[key] for key in _TEXT_FIELDS if key in reading}
    train_reading |= {
        "format": train_format,
        "encoding": train_encoding,
        "skip_broken": train_skip_broken,
    }
    with contextlib.redirect_stdout(sys.stderr):
        overlaps = overlap(
            reading | {"source": corpus},
            [train_reading | {"source": source} for source in train],
            out=out,
            ngram=ngram,
            max_share=max_share,
            address=address,
        )
    if as_json:
        printing.print_json(overlaps.to_dicts())
    else:
        printing.print_overlaps(overlaps, out)


@_command
def clean(
    out: Out = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Clear a store's cached texts, tokens and references. Results stay."""
    from ray_eval.report.formats import size
    from ray_eval.store import cache

    verb = "Would free" if dry_run else "Freed"
    for kind, count in cache.clean(_open(out), dry_run).items():
        print(f"{verb} {size(count)} of {kind}.")


@_command
def forget(
    which: Annotated[
        str, typer.Argument(metavar="ID_OR_MODEL", help="A model, an evaluation's id or a suite.")
    ],
    out: Out = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
) -> None:
    """Remove results and everything derived from them."""
    from ray_eval.report.drawing import print_blocks
    from ray_eval.report.results import forgotten_report
    from ray_eval.store.forgetting import forget, forget_suite

    store = _open(out)
    if forget_suite(store, which, dry_run):
        verb = "Would remove" if dry_run else "Removed"
        print(f"{verb} the suite {printable(which)}. Its members' results stay.")
    else:
        print_blocks(forgotten_report(forget(store, which, dry_run), dry_run))


@_command
def init(
    job_file: Annotated[Path, typer.Argument(metavar="[JOB.yaml]")] = Path("job.yaml"),
) -> None:
    """Write a commented job file, and beside it the schema with which editors complete it."""
    from ray_eval.cli.starter import write_starter

    write_starter(job_file)
    print(f"Wrote {job_file}. Name your models and corpora there, then: ray-eval run {job_file}")


for machine_command in machines.COMMANDS:
    _command(machine_command)


def _or_default(out: str | None) -> str:
    from ray_eval.spec.job import DEFAULT_OUT

    return out or DEFAULT_OUT


def _open(out: str | None) -> "Store":
    from ray_eval.store.opening import open_store

    return open_store(_or_default(out))


@contextlib.contextmanager
def _reading(out: str | None) -> Iterator["Store"]:
    """Opens the store, and names the file if the block meets a damaged one."""
    from ray_eval.store.scanning import naming_damage

    store = _open(out)
    with naming_damage(store):
        yield store


def _run_job(
    job: "Job", rescore: bool, verbose: bool, launch_id: str | None = None
) -> "Conclusion":
    from ray_eval.pipeline.run import run_job

    with contextlib.redirect_stdout(sys.stderr):  # Ray prints its workers' logs
        return run_job(job, rescore, verbose, launch_id)


def _follow(
    job: "Job",
    rescore: bool,
    verbose: bool,
    print_run: Callable[["Conclusion"], None],
    launch_id: str | None,
) -> NoReturn:
    from ray_eval.pipeline.following import follow

    if rescore:
        raise InputError("--follow and --rescore cannot be combined. Rescore first.")
    stdout = sys.stdout

    def after_run(ended: "Conclusion") -> None:
        with contextlib.redirect_stdout(stdout):
            print_run(ended)
        stdout.flush()
        if ended.failures:
            print(f"Error: {printable(ended.failures)}", file=sys.stderr)
        if job.watch.fail_on_regression and ended.regressions:
            raise typer.Exit(3)

    with contextlib.redirect_stdout(sys.stderr):
        follow(job, verbose, after_run, launch_id)


def _exit(ended: "Conclusion", job: "Job") -> None:
    from ray_eval.cli.printing import exit_status

    if ended.failures:
        raise EvaluationError(ended.failures)
    if job.watch.fail_on_regression and ended.regressions:
        raise typer.Exit(3)
    raise typer.Exit(exit_status(ended))

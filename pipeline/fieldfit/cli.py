"""The `fieldfit` command. Each command imports what it needs, so that `--help` is instant."""

import json
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

import fieldfit
from fieldfit.errors import InputError
from fieldfit.formatting import escape_control_characters, format_count, format_table

if TYPE_CHECKING:
    from fieldfit.analysis.results import Results
    from fieldfit.analysis.row_queries import RowQuery
    from fieldfit.sweep.cluster.config import ClusterConfig
    from fieldfit.sweep.run import SweepOutcome
    from fieldfit.sweep.workflow import Workflow

MAX_ROWS_AFTER_RUN = 20

app = Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 success; 1 some runs failed or did not converge; 2 bad input; "
    "130 interrupted.",
)


def _make_output_option(metavar: str, text: str) -> Any:
    return Option("-o", "--output", metavar=metavar, help=text)


def _make_set_option(text: str) -> Any:
    return Option("--set", metavar="KEY=VALUE", help=f"{text} VALUE is YAML. Can be repeated.")


StoreArgument = Annotated[Path, Argument(metavar="STORE", help="A store that fit or run wrote.")]
FileArgument = Annotated[
    Path, Argument(metavar="FILE", help="A table: CSV, Parquet, NetCDF and others.")
]
SetOption = Annotated[list[str] | None, _make_set_option("A setting, as in prior.length=0.3.")]
SweptOption = Annotated[
    list[str] | None, _make_set_option("A swept value to use instead of the best.")
]
DatasetOption = Annotated[str | None, Option(metavar="NAME", help="Use only this dataset.")]
OverwriteOption = Annotated[
    bool, Option("--overwrite", help="Replace the store, and repeat every run.")
]
CsvOption = Annotated[Path | None, _make_output_option("CSV", "Standard output if left out.")]
JsonOption = Annotated[bool, Option("--json", help="Print JSON, for scripts.")]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command, and exit with its status."""
    if isinstance(sys.stdout, TextIOWrapper):  # names may not be encodable
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _print_error(f"Warning: {message}")
        try:
            app(arguments, prog_name="fieldfit")
        except InputError as error:
            _print_error(f"Error: {error}")
            sys.exit(2)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"fieldfit {fieldfit.__version__}")
        raise Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Probability densities p(y) and p(y|x) from data, by Bayesian field theory."""


@app.command()
def fit(
    file: FileArgument,
    y: Annotated[
        list[str] | None, Option("-y", metavar="COLUMN", help="A response column; up to two.")
    ] = None,
    x: Annotated[
        list[str] | None, Option("-x", metavar="COLUMN", help="A predictor column; up to 64.")
    ] = None,
    sets: SetOption = None,
    output: Annotated[
        Path | None, _make_output_option("STORE", "Keep the fit in this store.")
    ] = None,
    device: Annotated[str, Option(metavar="auto|cpu|gpu", help="Where to compute.")] = "auto",
    overwrite: OverwriteOption = False,
) -> None:
    """Fit one file, and say what was chosen."""
    from tempfile import TemporaryDirectory

    from fieldfit.fitting.batch import select_single_fit_device
    from fieldfit.sweep.cluster.config import load_cluster
    from fieldfit.sweep.workflow import load_workflow

    document = {"data": str(file)} | {key: names for key, names in (("y", y), ("x", x)) if names}
    with ExitStack() as stack:
        store = output or Path(stack.enter_context(TemporaryDirectory()), "fit.zarr")
        workflow = load_workflow(document, sets or (), store)
        cluster = load_cluster({"device": select_single_fit_device(workflow.examples[0], device)})
        outcome = _run_workflow(workflow, cluster, overwrite, progress=False)
        _print_fit(fieldfit.open(outcome.path))
    if output:
        print(f"Saved in {escape_control_characters(str(output))}")
    else:
        _print_error("Add -o STORE to keep the fit, for `fieldfit plot` and `fieldfit score`.")
    raise Exit(outcome.exit_status)


@app.command()
def run(
    workflow: Annotated[Path, Argument(metavar="WORKFLOW", help="A YAML file.")],
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="Where to run; this machine if left out.")
    ] = None,
    sets: SetOption = None,
    output: Annotated[
        Path | None, _make_output_option("STORE", "In place of the workflow's output.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and estimate; store nothing.")
    ] = False,
    overwrite: OverwriteOption = False,
    update: Annotated[
        bool, Option("--update", help="Refit the datasets whose data changed.")
    ] = False,
) -> None:
    """Make the runs of a workflow, or resume them."""
    from fieldfit.sweep.cluster.config import load_cluster
    from fieldfit.sweep.run import preview_workflow
    from fieldfit.sweep.workflow import load_workflow

    job = load_workflow(workflow, sets or (), output), load_cluster(cluster)
    if dry_run:
        print(
            *map(
                escape_control_characters,
                preview_workflow(*job, overwrite=overwrite, update=update).split("\n"),
            ),
            sep="\n",
        )
        return
    outcome = _run_workflow(*job, overwrite, progress=True, update=update)
    _print_best(fieldfit.open(outcome.path), MAX_ROWS_AFTER_RUN)
    print(f"Saved in {escape_control_characters(str(outcome.path))}")
    raise Exit(outcome.exit_status)


@app.command()
def status(store: StoreArgument, as_json: JsonOption = False) -> None:
    """Count the runs by status, and say why any failed."""
    from fieldfit.analysis.status import format_status

    opened = fieldfit.open(store).store
    print(json.dumps(opened.count_statuses()) if as_json else format_status(opened))


@app.command()
def best(store: StoreArgument, as_json: JsonOption = False) -> None:
    """Show each dataset's best run, and its lead."""
    results = fieldfit.open(store)
    if as_json:
        import numpy as np

        rows = results.best().replace([np.inf, -np.inf], np.nan)
        print(json.dumps(rows.astype(object).where(rows.notna(), None).to_dict("records")))
    else:
        _print_best(results)


@app.command()
def score(
    store: StoreArgument,
    file: FileArgument,
    output: CsvOption = None,
    dataset: DatasetOption = None,
    sets: SweptOption = None,
) -> None:
    """Write a file's rows with a log_density column."""
    from fieldfit.analysis.row_queries import SCORE_QUERY

    _write_query_results(SCORE_QUERY, store, file, output, dataset, sets)


@app.command()
def predict(
    store: StoreArgument,
    file: FileArgument,
    quantile: Annotated[
        list[str] | None, Option(metavar="Q", help="Add the column quantile_Q. Can be repeated.")
    ] = None,
    mean: Annotated[bool, Option("--mean", help="Add the column mean.")] = False,
    above: Annotated[
        list[str] | None,
        Option(metavar="VALUE", help="Add the column probability_above_VALUE. Can be repeated."),
    ] = None,
    equal: Annotated[
        list[str] | None,
        Option(
            metavar="VALUE",
            help="Add the column probability_of_VALUE, for a category, a count or a point mass. "
            "Can be repeated.",
        ),
    ] = None,
    output: CsvOption = None,
    dataset: DatasetOption = None,
    sets: SweptOption = None,
) -> None:
    """Write a file's rows with quantiles, the mean or probabilities of y."""
    from fieldfit.analysis.row_queries import build_prediction_query

    query = build_prediction_query(quantile or [], mean, above or [], equal or [])
    _write_query_results(query, store, file, output, dataset, sets)


@app.command()
def plot(
    store: StoreArgument,
    output: Annotated[
        Path | None, _make_output_option("PNG", "Or .pdf or .svg; STORE-plot.png if left out.")
    ] = None,
    dataset: DatasetOption = None,
    sets: SweptOption = None,
    scale: Annotated[
        str, Option(metavar="linear|log", help="log draws −ln p, relative to the mode.")
    ] = "linear",
) -> None:
    """Draw the best densities, and the sweep's scores."""
    from fieldfit.analysis.figures import save_store_plot

    opened = fieldfit.open(store).store
    output = output or Path(f"{opened.path.resolve().stem}-plot.png")
    save_store_plot(opened, output, dataset, _parse_swept_values(sets), scale)
    print(escape_control_characters(str(output)))


@app.command()
def report(
    store: StoreArgument,
    output: Annotated[
        Path | None, _make_output_option("HTML", "STORE-report.html if left out.")
    ] = None,
) -> None:
    """Write one HTML page about a store."""
    results = fieldfit.open(store)
    output = output or Path(f"{results.path.resolve().stem}-report.html")
    results.report(output)
    print(escape_control_characters(str(output)))


def _run_workflow(
    workflow: "Workflow",
    cluster: "ClusterConfig",
    overwrite: bool,
    progress: bool,
    update: bool = False,
) -> "SweepOutcome":
    from fieldfit.sweep.interrupts import RESUME_HINT, SweepAbortedError
    from fieldfit.sweep.run import execute_workflow

    try:
        return execute_workflow(
            workflow, cluster, overwrite=overwrite, update=update, progress=progress
        )
    except SweepAbortedError as error:
        _print_error(f"Error: {error}")
        raise Exit(1) from None
    except KeyboardInterrupt:
        _print_error(f"Interrupted. {RESUME_HINT}")
        raise Exit(130) from None


def _write_query_results(
    query: "RowQuery",
    store: Path,
    file: Path,
    output: Path | None,
    dataset: str | None,
    sets: list[str] | None,
) -> None:
    from fieldfit.analysis.csv_output import write_csv
    from fieldfit.analysis.output import open_output_file
    from fieldfit.analysis.row_queries import iter_query_results

    if output and output.exists() and file.exists() and output.samefile(file):
        raise InputError(f"-o {output} would replace the input file. Choose another output.")
    swept = _parse_swept_values(sets)
    frames = iter_query_results(fieldfit.open(store).store, file, query, dataset, swept)
    first_frames = list(islice(frames, 2))  # so that bad input in a small file writes nothing
    with open_output_file(output) if output else nullcontext(sys.stdout.buffer) as stream:
        write_csv(chain(first_frames, frames), stream)


def _print_fit(results: "Results") -> None:
    from fieldfit.analysis.status import format_progress

    store = results.store
    if (kept := store.read_scalar("kept")).size > 1:
        _print_best(results, MAX_ROWS_AFTER_RUN)
    elif kept.all():
        print(store.read_density(0))
        if (held_out := store.read_scalar("cv_log_likelihood").item()) == held_out:
            print(f"Held-out log density: {held_out:.4f} a row")
    else:
        print(format_progress(store))


def _print_best(results: "Results", max_rows: int | None = None) -> None:
    from fieldfit.analysis.ranking import format_best_columns
    from fieldfit.analysis.status import format_progress

    with warnings.catch_warnings(record=True) as caught:  # printed after the table
        rows = results.best()
    if len(rows):
        print(format_table(format_best_columns(results.store, rows[:max_rows])), flush=True)
    if max_rows and len(rows) > max_rows:
        print(f"`fieldfit best` lists {format_count(len(rows) - max_rows, 'further row')}.")
    for warning in caught:
        _print_error(f"Warning: {warning.message}")
    if any(count for status, count in results.store.count_statuses().items() if status != "done"):
        _print_error(f"{format_progress(results.store)} Only those that are done are ranked.")


def _parse_swept_values(sets: list[str] | None) -> dict[str, Any]:
    if not sets:
        return {}
    from fieldfit.sweep.documents import parse_assignments

    return parse_assignments(sets)


def _print_error(text: str) -> None:
    print(*map(escape_control_characters, text.split("\n")), sep="\n", file=sys.stderr)

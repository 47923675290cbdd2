"""One HTML page about a store, which needs no network."""

import warnings
from base64 import b64encode
from io import BytesIO, StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import matplotlib as mpl
from matplotlib.figure import Figure
from ruamel.yaml import YAML

import fieldfit
from fieldfit.analysis.figures import build_run_plot_data
from fieldfit.analysis.output import open_output_file
from fieldfit.analysis.ranking import compute_leads, describe_edge_optima, format_best_columns
from fieldfit.analysis.run_selection import select_runs_to_plot
from fieldfit.analysis.status import format_progress, group_failures
from fieldfit.analysis.sweep_scores import compute_sweep_scores
from fieldfit.diagnostics.summary import format_formula, summarize_fit
from fieldfit.errors import InputError
from fieldfit.formatting import escape_control_characters, format_value
from fieldfit.plots.data.builder import build_plot_data
from fieldfit.plots.density import get_figure_size, plot_density
from fieldfit.plots.sweep import SCORE_FIGURE_SIZE, plot_scores
from fieldfit.plots.thumbnail import render_thumbnail
from fieldfit.regression.result import RegressionResult
from fieldfit.store.reader import Store, describe_run

if TYPE_CHECKING:
    import pandas as pd

MAX_FIGURES = 12
"""This many datasets get full figures. All have a thumbnail in the table."""
MAX_TABLE_ROWS = 5000
MAX_FAILURE_GROUPS = 1000
THUMBNAIL_POINTS = 72


def write_report(store: Store, path: Path) -> None:
    """Render report.html for `store`, and write it atomically to `path`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fieldfit.analysis", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_value": format_value,
        "escape_controls": escape_control_characters,
    }
    with open_output_file(path) as file:
        file.write(environment.get_template("report.html").render(_build_context(store)).encode())


def _build_context(store: Store) -> dict[str, Any]:
    schema, runs = store.schema, store.read_runs()
    best = compute_leads(store, runs)
    best_runs = (
        select_runs_to_plot(runs)
        .join(best[["lead", "lead_error"]])
        .sort_values(list(schema.run_dims))
    )
    rows, failure_groups = best_runs[:MAX_TABLE_ROWS], group_failures(store)
    columns = format_best_columns(store, rows)
    has_scores = len(runs) > len(schema.datasets)
    return {
        "name": store.path.name,
        "version": fieldfit.__version__,
        "formulas": [format_formula(view.x, view.y) for view in schema.views],
        "datasets": len(schema.datasets),
        "counts": store.count_statuses(),
        "progress": format_progress(store),
        "failure_groups": failure_groups[:MAX_FAILURE_GROUPS],
        "omitted_group_count": max(0, len(failure_groups) - MAX_FAILURE_GROUPS),
        "edge_messages": describe_edge_optima(store, best.sort_index()),
        "scores": _render_scores(store, runs) if has_scores and len(schema.datasets) > 1 else None,
        "headings": list(columns),
        "rows": [
            {"cells": cells, "status": status, **_build_thumbnail(store, run_number, is_kept)}
            for run_number, status, is_kept, *cells in zip(
                rows.index, rows["status"], rows["kept"], *columns.values(), strict=True
            )
        ],
        "omitted_row_count": len(best_runs) - len(rows),
        "unfinished_datasets": sorted(set(schema.datasets) - set(best_runs["dataset"]))[
            :MAX_TABLE_ROWS
        ],
        "cards": [
            _build_card(store, runs, run_number, has_scores)
            for run_number in rows.index[:MAX_FIGURES]
        ],
        "workflow": _format_yaml(store.workflow),
    }


def _build_thumbnail(store: Store, run_number: int, is_kept: bool) -> dict[str, Any]:
    if not is_kept:
        return {"image": None, "notes": ["not kept"]}
    try:
        density = store.read_density(run_number)
    except InputError as error:
        return {"image": None, "notes": [str(error)]}
    if isinstance(density.result, RegressionResult):  # its figure takes seconds
        return {"image": None, "notes": [format_formula(density.x, density.y)]}
    image, notes = render_thumbnail(build_plot_data(density.result, resolution=THUMBNAIL_POINTS))
    return {"image": _to_data_url("png", image), "notes": notes}


def _build_card(
    store: Store, runs: "pd.DataFrame", run_number: int, has_scores: bool
) -> dict[str, Any]:
    dataset_runs = runs[runs["dataset"] == runs["dataset"][run_number]]
    card: dict[str, Any] = {"title": describe_run(store.schema, store.get_run_index(run_number))}
    card |= {
        "scores": _render_scores(store, dataset_runs) if has_scores else None,
        "density": None,
        "facts": {},
    }
    if runs["kept"][run_number]:
        try:
            plot_data = build_run_plot_data(store, run_number)
        except InputError:  # the table shows the error
            return card
        ax = Figure(get_figure_size(plot_data), layout="constrained").add_subplot()
        card["density"] = _render_svg(plot_density(plot_data, ax))
        card["facts"] = summarize_fit(store.read_density(run_number).result)[1]
    return card


def _render_scores(store: Store, runs: "pd.DataFrame") -> str:
    ax = Figure(SCORE_FIGURE_SIZE, layout="constrained").add_subplot()
    return _render_svg(plot_scores(compute_sweep_scores(store, runs), ax))


def _render_svg(figure: Figure) -> str:
    """Return `figure` as a data URL. Text stays text, since a browser has more fonts."""
    file = BytesIO()
    with (
        mpl.rc_context({"svg.fonttype": "none", "svg.image_inline": True}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, format="svg", metadata={"Date": None})
    return _to_data_url("svg+xml", file.getvalue())


def _to_data_url(image_type: str, image: bytes) -> str:
    return f"data:image/{image_type};base64,{b64encode(image).decode()}"


def _format_yaml(workflow: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({key: value for key, value in workflow.items() if value not in (None, {})}, text)
    return text.getvalue()

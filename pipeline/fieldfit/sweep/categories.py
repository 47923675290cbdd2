"""The categorical columns of a workflow, which are the same for all of its runs."""

from contextlib import suppress
from dataclasses import replace

from fieldfit.errors import InputError
from fieldfit.fitting.recorded_scores import RECORDING_SETTINGS
from fieldfit.store.locking import has_store
from fieldfit.store.reader import Store
from fieldfit.sweep.sources import MAX_METADATA_ATTEMPTS, find_sources
from fieldfit.sweep.workflow import Workflow
from fieldfit.tables import classify_columns
from fieldfit.tables.categories import ColumnKind


def add_categorical_columns(workflow: Workflow, overwrite: bool) -> Workflow:
    """Add to `categorical` the columns of labels in the first readable source.

    A store that is resumed keeps its own, so that the files may change without changing the model.
    """
    if workflow.is_swept("categorical"):
        raise InputError(
            "categorical cannot be swept, since the data are read once. Give one list."
        )
    axes = list(dict.fromkeys(name for each in workflow.examples for name in each.axes))
    declared = workflow.fixed.get("categorical") or []
    names = list(map(str, declared if isinstance(declared, list | tuple) else [declared]))
    if unused := [name for name in names if name not in axes]:
        raise InputError(f"categorical names {unused[0]!r}, which is neither x nor y in any run.")
    if has_store(workflow.output) and not overwrite:
        stored = Store(workflow.output).workflow.get("categorical") or []
        names += [name for name in stored if name in axes]
    else:
        kinds = _classify_first_source(workflow)
        for example in workflow.examples:
            names += example.add_categorical(kinds).categorical
    if names:
        workflow = replace(workflow, fixed=workflow.fixed | {"categorical": sorted(set(names))})
    if any(example.is_regression for example in workflow.examples):
        _check_regression_options(workflow)
    return workflow


def _classify_first_source(workflow: Workflow) -> dict[str, ColumnKind]:
    """Return the kinds of the columns, or none. Planning and validation report errors later."""
    with suppress(InputError):
        for source in find_sources(workflow)[:MAX_METADATA_ATTEMPTS]:
            with suppress(InputError):
                return classify_columns(source.tables[0], source.columns, source.read_options)
    return {}


def _check_regression_options(workflow: Workflow) -> None:
    if workflow.options.draws:
        raise InputError(
            f"draws={workflow.options.draws} cannot be combined with categorical columns or more "
            "than two x, since the store has no table for the bands. Leave it out, and call "
            "`posterior` on a run's density."
        )
    for setting in filter(workflow.is_swept, RECORDING_SETTINGS):
        raise InputError(
            f"{setting} cannot be swept with categorical columns or more than two x, since the "
            "scores would not be comparable. Give it one value."
        )

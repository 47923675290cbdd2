"""The columns of `censored` and `error`: their validation, and their form in `Rows`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.errors import InputError
from fieldfit.formatting import format_count
from fieldfit.observations.rows import Rows
from fieldfit_kernels.backend import Array, namespace, to_host

MAX_FOLDED_DEVIATIONS = 7
"""An error can carry a recorded value this many standard deviations beyond a bound. One row in
10¹² goes further."""


def apply_recording(columns: Mapping[str, Array], settings: Settings) -> dict[str, Array]:
    """Return the entries of `columns` that must change before the rows are checked.

    A censored row needs no error, so a missing one becomes 0. Bounds apply to the true values, so a
    value that its error has carried beyond one is mirrored back, as the blur is.
    """
    changed: dict[str, Array] = {}
    for name, error in (settings.error or {}).items():
        values, xp = columns[name], namespace(columns[name])
        is_censored = columns[settings.censored] != 0 if settings.censored else xp.zeros((), bool)
        deviations = columns[error] if isinstance(error, str) else error
        if isinstance(error, str) and settings.censored:
            changed[error] = xp.where(is_censored & xp.isnan(deviations), 0.0, deviations)
        low, high = settings.get_limits(name)
        is_bounded = np.isfinite([low, high]).any() and not settings.is_periodic(name)
        if is_bounded and settings.outside == "error":
            excess = xp.maximum(low - values, values - high)
            is_folded = (excess > 0) & (excess < MAX_FOLDED_DEVIATIONS * deviations) & ~is_censored
            changed[name] = xp.where(is_folded, _fold_values(values, low, high), values)
    return changed


def attach_recording(rows: Rows, columns: Mapping[str, Array], settings: Settings) -> Rows:
    """Return `rows` with the `sides` and the `errors` that `columns` hold for them."""
    if not settings.is_indirect:
        return rows
    xp, shape = namespace(rows.weights), rows.weights.shape
    sources = [settings.error.get(name, 0.0) for name in settings.y] if settings.error else []
    errors = tuple(
        columns[source] if isinstance(source, str) else xp.full(shape, source, float)
        for source in sources
    )
    sides = columns[settings.censored] if settings.censored else None
    return replace(rows, sides=sides, errors=errors)


def find_recording_errors(
    columns: Mapping[str, Array], is_kept: Array, settings: Settings
) -> dict[int, InputError]:
    """Return why a member is invalid: a negative error, an unknown code or an empty interval."""
    xp, messages = namespace(is_kept), dict[int, str]()
    for name in settings.error_columns:
        minima = to_host(xp.where(is_kept, columns[name], 0.0).min(axis=1))
        for member in np.flatnonzero(minima < 0).tolist():
            messages[member] = (
                f"Column {name!r} holds negative errors, down to {minima[member]:g}. Give "
                "standard deviations of zero or more, or mark those as missing."
            )
    if column := settings.censored:
        y, sides = settings.y[0], columns[column]
        low, high = settings.get_limits(y)
        is_impossible = ((sides > 0) & (columns[y] == high)) | ((sides < 0) & (columns[y] == low))
        row_counts = to_host((is_kept & is_impossible).sum(axis=1))
        for member in np.flatnonzero(row_counts).tolist():
            messages[member] = (
                f"Column {column!r} puts {format_count(int(row_counts[member]), 'row')} beyond "
                f"bounds[{y!r}]. Bounds apply to the true values, so widen them."
            )
        is_unknown = is_kept & (sides != 0) & (abs(sides) != 1)
        codes = to_host(xp.where(is_unknown, sides, -np.inf).max(axis=1))
        for member in np.flatnonzero(codes > -np.inf).tolist():
            messages[member] = (
                f"Column {column!r} holds {codes[member]:g}, and censored needs 0 where {y!r} was "
                "observed, 1 where the true value is above it, and -1 where it is below. Recode "
                "the column, for example with derive."
            )
    return {member: InputError(message) for member, message in messages.items()}


def read_recorded_rows(
    columns: Mapping[str, np.ndarray], settings: Settings
) -> tuple[Rows, np.ndarray]:
    """Return the complete rows of `settings.recorded_columns`, with weight 1, and their indices."""
    columns = dict(columns) | apply_recording(columns, settings)
    indices = np.flatnonzero(~np.isnan(np.stack([*columns.values()])).any(axis=0))
    columns = {name: values[indices] for name, values in columns.items()}
    batched = {name: values[None] for name, values in columns.items()}
    ones = np.ones(len(indices))
    if len(indices) and (errors := find_recording_errors(batched, ones[None] > 0, settings)):
        raise errors[0]
    rows = Rows(tuple(columns[name] for name in settings.axes), ones, ones)
    return attach_recording(rows, columns, settings), indices


def _fold_values(values: Array, low: float, high: float) -> Array:
    """Mirror `values` at `low` and `high` until they lie between them."""
    if np.isfinite(high - low):
        return (high - abs((values - low) % (2 * (high - low)) - (high - low))).clip(low, high)
    return low + abs(values - low) if np.isfinite(low) else high - abs(high - values)

"""Adapting a store's x and y axes to its runs, so that `density` is neither cut off nor blurred.

An axis changes in two ways only: cells are appended at its ends, and cells are bisected. So every
edge stays an edge, and a cell that is not bisected keeps its values. Axes that the settings fix
as those of the lattice never change.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from fieldfit.distributions.batch import tabulate_many
from fieldfit.distributions.grid import OutputGridAxis
from fieldfit.fitting.result import FitResult
from fieldfit.store.chunks import list_indices
from fieldfit.store.coverage import (
    compute_cell_volumes,
    select_peaks,
    subtract_atoms,
    tabulate_atoms,
)
from fieldfit.store.maintenance import TaskRunner, replace_axes, run_in_process
from fieldfit.store.reader import Store
from fieldfit.store.schema import StoreSchema
from fieldfit.store.variables import View
from fieldfit.store.writer import StoreWriter

MAX_TABLE_CELLS, MAX_STORE_CELLS = 2**20, 2**27
"""Bisection stops at 8 MiB for one table, and at 1 GiB for all of them."""
EXTENSION_GROWTH = 4
"""New datasets may enlarge the tables by this factor even if the store is above its limit."""
MIN_COVERED_MASS, TARGET_COVERED_MASS = 0.95, 0.997
MAX_UNRESOLVED_MASS, TARGET_PEAK_RATIO = 0.02, 1.2
"""A run beyond a limit changes the axes. The targets are stricter, so that few runs do."""
MIN_PEAK_SHARE = 1e-3
"""Peaks with less than this share of the largest one's mass are left unresolved."""
PEAK_RADIUS = 3
"""The cells on each side of a peak that are bisected with it, to resolve its flanks."""
X_OVERHANG, Y_OVERHANG = 0.05, 0.1
"""The fraction of a new dataset's own axis that may lie beyond the store's. A y axis has margins
of about this size, which hold little mass."""
MAX_WIDTH_RATIO, TARGET_WIDTH_RATIO = 8, 2
"""How many times wider than a new dataset's own cells those of the store may be, and become. The
limit applies to x alone, since the fits show better whether y is resolved."""
TAIL_EXTENSION = 0.25
"""The fraction of its length by which a y axis is extended at each end, to cover a tail."""
MAX_NEIGHBOUR_RATIO = 2.5
"""Adjacent cells differ in width by at most this, so that the trapezoidal rule stays accurate."""
MAX_ROUNDS = 48
"""Each round halves cells, and a float has 52 bits."""


def extend_axes(
    writer: StoreWriter,
    requests: Sequence[tuple[View, Mapping[str, OutputGridAxis]]],
    run_tasks: TaskRunner = run_in_process,
) -> None:
    """Make the axes cover datasets that are about to be fitted. No batch may be in flight.

    Parameters
    ----------
    writer
        The store. Read `writer.arrays` again afterwards.
    requests
        Each view, with the axes by column that the new datasets would get in a store of their own.
    run_tasks
        Runs the tasks that tabulate the stored fits again.
    """
    schema = writer.schema
    table_size = max((schema.count_cells(view.dims) for view in schema.views), default=0)
    limit = max(_get_cell_limit(writer), min(MAX_TABLE_CELLS, EXTENSION_GROWTH * table_size))
    refiner = AxisRefiner(schema, limit)
    for view, axes in requests:
        refiner.cover_axes(view, axes)
    if refiner.changed_axes:
        replace_axes(writer, refiner.changed_axes, run_tasks)


def refine_axes(writer: StoreWriter, run_tasks: TaskRunner = run_in_process) -> None:
    """Make the axes cover and resolve the stored fits. No batch may be in flight.

    This reads no fit unless a run is beyond `MIN_COVERED_MASS` or `MAX_UNRESOLVED_MASS`.
    """
    scalars = writer.scalar_table.scalars
    covered, unresolved = scalars["covered_mass"], scalars["unresolved_mass"]
    is_unsuited = (covered < MIN_COVERED_MASS) | (unresolved > MAX_UNRESOLVED_MASS)
    refiner = AxisRefiner(writer.schema, _get_cell_limit(writer))
    indices = list_indices(is_unsuited & scalars["kept"])
    if not indices or not refiner.is_within_limit(refiner.axes):
        return
    writer.flush()
    store = Store(writer.path)
    for index in sorted(indices, key=lambda index: covered[index] - unresolved[index]):
        fit = store.read_fit(index)
        if isinstance(fit, FitResult) and not refiner.resolve_fit(fit):
            break
    if refiner.changed_axes:
        replace_axes(writer, refiner.changed_axes, run_tasks)


def _get_cell_limit(writer: StoreWriter) -> int:
    """Return the most cells of a table, if all runs that may be kept are."""
    schema = writer.schema
    keeps_all = writer.attributes["workflow"].get("keep", "all") == "all"
    run_count = prod(schema.shape) if keeps_all else len(schema.datasets)
    array_count = max([1, *(len(view.arrays) for view in schema.views)])
    return min(MAX_TABLE_CELLS, MAX_STORE_CELLS // (run_count * array_count))


class AxisRefiner:
    """Changes a copy of the axes of `schema`, while no table exceeds `max_cell_count` cells."""

    def __init__(self, schema: StoreSchema, max_cell_count: int = MAX_TABLE_CELLS) -> None:
        self.schema, self.max_cell_count = schema, max_cell_count
        self.axes = {dim: axis.to_grid_axis() for dim, axis in schema.axes.items()}

    @property
    def changed_axes(self) -> dict[str, OutputGridAxis]:
        """The axes that differ from the schema's, by dimension name."""
        stored = self.schema.axes
        return {d: axis for d, axis in self.axes.items() if axis.edges.tolist() != stored[d].edges}

    def is_within_limit(self, axes: Mapping[str, OutputGridAxis]) -> bool:
        sizes = (prod(len(axes[dim].edges) - 1 for dim in view.dims) for view in self.schema.views)
        return max(sizes) <= self.max_cell_count

    def cover_axes(self, view: View, requested: Mapping[str, OutputGridAxis]) -> None:
        """Extend and bisect the axes of `view` that fall short of the `requested` ones."""
        targets = {}
        for column, dim in zip(view.x + view.y, view.dims, strict=True):
            edges, target = self.axes[dim].edges, requested[column].edges
            slack = (Y_OVERHANG if column in view.y else X_OVERHANG) * (target[-1] - target[0])
            low = target[0] if target[0] + slack < edges[0] else edges[0]
            high = target[-1] if target[-1] - slack > edges[-1] else edges[-1]
            is_coarse = column in view.x and _find_wide_cells(edges, target, MAX_WIDTH_RATIO).any()
            if not self.axes[dim].is_lattice and (is_coarse or low < edges[0] or high > edges[-1]):
                self.axes[dim] = replace(self.axes[dim], edges=extend_edges(edges, low, high))
                targets[dim] = target
        for _ in range(MAX_ROUNDS):
            selections = {
                dim: _find_wide_cells(self.axes[dim].edges, target, TARGET_WIDTH_RATIO)
                for dim, target in targets.items()
            }
            if not any(map(np.any, selections.values())) or not self._bisect(selections):
                return

    def resolve_fit(self, fit: FitResult) -> bool:
        """Extend and bisect the y axes until they suit `fit`. Return False at the size limit."""
        view = self.schema.get_view(fit.settings.x, fit.settings.y)
        assert view is not None
        atoms = tabulate_atoms(fit.distribution, [self.axes[dim] for dim in view.x_dims])
        for _ in range(MAX_ROUNDS):
            axes = {self.schema.axes[dim].column: self.axes[dim] for dim in view.dims}
            y_axes = [self.axes[dim] for dim in view.y_dims]
            volumes = compute_cell_volumes(y_axes)
            table = tabulate_many([fit.distribution], axes)[0]
            covered_mass = (table * volumes).reshape(-1, volumes.size).sum(axis=1).min()
            subtract_atoms(table, atoms, y_axes[-1])
            selections = {
                dim: _find_peak_cells(table.reshape(-1, *volumes.shape), volumes, position)
                for position, dim in enumerate(view.y_dims, 1)
                if not self.axes[dim].is_lattice
            }
            if any(map(np.any, selections.values())):
                if not self._bisect(selections):
                    return False
            elif covered_mass > TARGET_COVERED_MASS or not self._extend_tails(view, fit):
                break
        return True

    def _extend_tails(self, view: View, fit: FitResult) -> bool:
        """Extend the y axes towards the bounds of `fit`, and return whether any has changed."""
        new_edges = {}
        for column, dim in zip(view.y, view.y_dims, strict=True):
            edges, (low, high) = self.axes[dim].edges, fit.settings.get_limits(column)
            step = TAIL_EXTENSION * (edges[-1] - edges[0])
            extended = extend_edges(edges, max(low, edges[0] - step), min(high, edges[-1] + step))
            if len(extended) > len(edges) and not self.axes[dim].is_lattice:
                new_edges[dim] = extended
        return bool(new_edges) and self._replace_edges(new_edges)

    def _bisect(self, selections: Mapping[str, NDArray[np.bool_]]) -> bool:
        return self._replace_edges(
            {
                dim: bisect_cells(self.axes[dim].edges, is_selected)
                for dim, is_selected in selections.items()
                if is_selected.any()
            }
        )

    def _replace_edges(self, new_edges: Mapping[str, NDArray[np.float64]]) -> bool:
        axes = self.axes | {dim: replace(self.axes[dim], edges=new_edges[dim]) for dim in new_edges}
        if is_allowed := self.is_within_limit(axes):
            self.axes = axes
        return is_allowed


def extend_edges(edges: NDArray[np.float64], low: float, high: float) -> NDArray[np.float64]:
    """Append cells of doubling width until `edges` reach `low` and `high`.

    >>> extend_edges(np.array([0.0, 1, 2]), 0.5, 9)
    array([0., 1., 2., 3., 5., 9.])
    """

    def compute_offsets(distance: float, width: float) -> NDArray[np.float64]:
        cell_count = int(np.ceil(np.log2(1 + max(distance, 0) / width)))
        offsets = 2.0 ** np.arange(1, cell_count + 1) - 1
        return np.asarray(distance * offsets[:-1] / offsets[-1:])

    below = edges[0] - compute_offsets(edges[0] - low, edges[1] - edges[0])
    above = edges[-1] + compute_offsets(high - edges[-1], edges[-1] - edges[-2])
    return np.unique([min(low, edges[0]), *below, *edges, *above, max(high, edges[-1])])


def bisect_cells(edges: NDArray[np.float64], is_selected: NDArray[np.bool_]) -> NDArray[np.float64]:
    """Bisect the selected cells, and then each that is too wide for its neighbours."""
    while is_selected.any():
        edges = np.union1d(edges, ((edges[1:] + edges[:-1]) / 2)[is_selected])
        widths = np.pad(np.diff(edges), 1, "edge")
        is_selected = widths[1:-1] > MAX_NEIGHBOUR_RATIO * np.minimum(widths[:-2], widths[2:])
    return edges


def _find_wide_cells(
    edges: NDArray[np.float64], target: NDArray[np.float64], ratio: float
) -> NDArray[np.bool_]:
    """Return a mask of the cells that span more than `ratio` cells of the edges `target`."""
    return np.asarray(np.diff(np.interp(edges, target, np.arange(len(target)))) > ratio)


def _find_peak_cells(
    table: NDArray[np.float64], volumes: NDArray[np.float64], axis: int
) -> NDArray[np.bool_]:
    """Return a mask of the cells along `axis` that hold or adjoin an unresolved peak at some x.

    `table` has one axis for all x, followed by the y axes.
    """
    peak_masses = np.moveaxis(select_peaks(table, axis, TARGET_PEAK_RATIO) * volumes, axis, 1)
    peak_masses = peak_masses.reshape(len(table), table.shape[axis], -1).sum(axis=2)
    peak_masses = peak_masses[peak_masses.sum(axis=1) > MAX_UNRESOLVED_MASS]
    is_peak = (peak_masses > MIN_PEAK_SHARE * peak_masses.max(axis=1, keepdims=True)).any(axis=0)
    windows = sliding_window_view(np.pad(is_peak, PEAK_RADIUS), 2 * PEAK_RADIUS + 1)
    return np.asarray(windows.any(axis=1))

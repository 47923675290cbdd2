"""The Fisher information between modes of a blurred image: two y axes and no x.

It is the Gram matrix of the modes' effects on the recorded cells. Both the modes and the blur are
products over the axes, so the first axis is blurred once for each of its modes, and the second by
one matrix product for all modes together.
"""

from fieldfit_kernels.backend import TINY, Array, is_on_host, namespace
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.recorded_cells import RecordedCells
from fieldfit_kernels.observation import apply_blur

HOST_CHUNK_ENTRIES, GPU_CHUNK_ENTRIES = 2**18, 2**26
"""The effects of all modes are held for as many rows of the image as have this many entries."""


def compute_image_information(
    recorded: RecordedCells, indices: list[Array], box_shape: tuple[int, ...]
) -> Array:
    """Return F between each member's modes, of shape (batch, size, size).

    `indices` holds the modes' indices along each axis, (batch, size), within `box_shape`.
    """
    xp, lattice, (batch_size, size) = namespace(recorded.mass), recorded.lattice, indices[0].shape
    first_basis, second_basis = (
        axis.to_cells(xp.eye(count, axis.mode_count), -1)
        for axis, count in zip(lattice.y, box_shape, strict=True)
    )
    first_blur, second_blur = (_build_blur_matrices(recorded, index) for index in range(2))
    second_modes = second_basis.take(indices[1], axis=0)[:, :, None]
    members, (row_count, column_count) = xp.arange(batch_size)[:, None], lattice.shape
    entries = HOST_CHUNK_ENTRIES if is_on_host(recorded.mass) else GPU_CHUNK_ENTRIES
    chunk_size = max(1, entries // (batch_size * size * column_count))
    matrix = xp.zeros((batch_size, size, size))
    for group in range(recorded.blurred.shape[1]):
        root_weights = xp.sqrt(recorded.cell_weights[:, group])
        factors = (root_weights / recorded.blurred[:, group])[:, None]
        half_blurred = first_blur[:, group, None] @ (first_basis[:, :, None] * recorded.mass)
        sums = xp.zeros((batch_size, size, 1))
        for start in range(0, row_count, chunk_size):
            rows = slice(start, start + chunk_size)
            effects = half_blurred[:, :, rows][members, indices[0]] * second_modes
            effects = effects.reshape(batch_size, -1, column_count) @ second_blur[:, group]
            effects = effects.reshape(batch_size, size, -1, column_count)
            effects *= factors[:, :, rows]
            effects = effects.reshape(batch_size, size, -1)
            matrix += effects @ effects.transpose(0, 2, 1)
            sums += effects @ root_weights[:, rows].reshape(batch_size, -1, 1)
        # The normalization of the recorded probabilities removes each effect's weighted mean.
        matrix -= sums * (sums.transpose(0, 2, 1) / (recorded.totals[:, group] + TINY))
    return matrix


def _build_blur_matrices(recorded: RecordedCells, index: int) -> Array:
    """Return the blur along the y axis `index`, of shape (batch, group, cell, cell)."""
    xp, axis = namespace(recorded.mass), recorded.lattice.y[index]
    widths: Array = recorded.blur_widths
    impulses = xp.eye(axis.cell_count)[:, None, None]
    blurred = apply_blur(Lattice((), (axis,)), widths[..., index, None], impulses)
    return xp.ascontiguousarray(xp.moveaxis(blurred, 0, -2))

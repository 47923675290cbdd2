"""A frame's maps for any x: past the range of the rows, they include the stretch of y.

`Frame.forward` and `Frame.inverse` leave it out, since they relate the lattice to the rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from fieldfit.frames.extrapolation import Stretch, compute_extension
from fieldfit.frames.frame import Frame
from fieldfit_kernels.backend import Array, namespace


def transform_points(frame: Frame, columns: Sequence[Array]) -> tuple[list[Array], Array]:
    """Return what `frame.forward` does, for `columns` on all the axes."""
    x = columns[: frame.x_ndim]
    positions, log_jacobian = frame.forward(x)[0], namespace(columns[0]).zeros(())
    for transform, values in list(zip(frame.transforms, columns, strict=True))[len(x) :]:
        position, log_slope = transform_y(frame, x, positions, values)
        positions.append(position % 1 if transform.is_periodic else position.clip(0, 1))
        log_jacobian = log_jacobian + log_slope
    return positions, log_jacobian


def transform_y(
    frame: Frame, x: Sequence[Array], earlier: Sequence[Array], values: Array
) -> tuple[Array, Array]:
    """Return the positions of `values` on the axis after `earlier`, and the log of their slope.

    `earlier` holds the positions on the earlier axes, and `x` the values of x. All broadcast.
    """
    transform, location_scale = (
        frame.transforms[len(earlier)],
        frame.evaluate_location_scale(earlier),
    )
    if not (stretch := _build_stretch(frame, x, earlier)):
        return transform.forward(values, location_scale)
    values, stretch_log_slope = stretch.inverse(values)
    position, log_slope = transform.forward(values, location_scale)
    return position, log_slope + stretch_log_slope


def invert_y(frame: Frame, x: Sequence[Array], positions: Sequence[Array]) -> list[Array]:
    """Return the values of each y at `positions` on all the axes, given the values of `x`."""
    columns = []
    for axis, values in enumerate(frame.inverse(positions), frame.x_ndim):
        stretch = _build_stretch(frame, x, positions[:axis])
        columns.append(stretch.forward(values) if stretch else values)
    return columns


def _build_stretch(frame: Frame, x: Sequence[Array], earlier: Sequence[Array]) -> Stretch | None:
    transform = frame.transforms[len(earlier)]
    if not (extension := transform.extrapolation and compute_extension(transform.extrapolation, x)):
        return None
    bounds = transform.low, transform.high
    if location_scale := frame.evaluate_location_scale(earlier):
        one, residual_transform = (
            namespace(x[0]).ones((1,) * x[0].ndim),
            replace(transform, cdf=None),
        )
        start, end = (residual_transform.inverse(sign * one, location_scale) for sign in (-1, 1))
    else:
        centre = extension.centre.clip(*bounds)
        start, end = ((centre + sign * extension.spread).clip(*bounds) for sign in (-1, 1))
    return Stretch.from_core(start, end, extension, bounds)

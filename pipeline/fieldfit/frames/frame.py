"""A frame: the map from the data's units onto the unit box, one axis after another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform, LocationScale
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import Array, namespace
from fieldfit_kernels.binning import Coordinate, interpolate

__all__ = ["AxisTransform", "Frame", "LocationScale", "get_cell_centres"]

MIN_SECANT_WIDTH = 1e-9
"""An interval narrower than this on the unit box uses the derivative at its start, because the
secant slope would lose its digits to cancellation."""


def get_cell_centres(cell_count: int) -> np.ndarray:
    """Return the centres of `cell_count` equal cells of the unit interval."""
    return (np.arange(cell_count) + 0.5) / cell_count


@dataclass(frozen=True)
class Frame:
    """A triangular map onto the unit box, for one fit or for a batch.

    For a batch, the arrays passed to a method have shape (member, ...) or (1, ...), and all have
    the same number of axes. `fieldfit.frames.batching` converts between the two forms.

    Attributes
    ----------
    name
        "box" or "adaptive".
    transforms
        One for each axis, x first. That of a y axis may depend on the positions on earlier axes.
    x_ndim
        The number of x axes.
    """

    name: str
    transforms: tuple[AxisTransform, ...]
    x_ndim: int

    def replace_axis(self, axis: int, transform: AxisTransform) -> "Frame":
        """Return this frame with `transform` on `axis`."""
        return replace(
            self, transforms=(*self.transforms[:axis], transform, *self.transforms[axis + 1 :])
        )

    def evaluate_location_scale(self, earlier: Sequence[Array]) -> LocationScale | None:
        """Interpolate the table of axis `len(earlier)`, if it has one, at positions `earlier`."""
        table = self.transforms[len(earlier)].location_scale
        if table is None:
            return None
        member_ndim = table.ndim - len(earlier) - 1
        axes = [
            Axis(cell_count, "periodic" if transform.is_periodic else "reflect")
            for cell_count, transform in zip(
                table.shape[member_ndim:-1], self.transforms, strict=False
            )
        ]
        earlier = namespace(table).broadcast_arrays(*earlier)
        shape = earlier[0].shape
        positions = [position.reshape(*shape[:member_ndim], -1) for position in earlier]
        interpolated = interpolate(axes, table, positions)
        shape = (*table.shape[:member_ndim], *shape[member_ndim:])
        location, log_scale = (interpolated[..., column].reshape(shape) for column in range(2))
        if polynomial := self.transforms[len(earlier)].polynomial:
            pairs = zip(self.transforms[: polynomial.ndim], earlier, strict=False)
            location += polynomial.evaluate([each.inverse(p, None) for each, p in pairs])
        return LocationScale(location, log_scale)

    def forward(self, values: Sequence[Array]) -> tuple[list[Array], Array]:
        """Return the positions of `values` on the first axes, and the log Jacobian over y."""
        positions: list[Array] = []
        log_jacobian = namespace(values[0]).zeros(()) if len(values) else np.zeros(())
        for transform, column in zip(self.transforms, values, strict=False):
            position, log_slope = transform.forward(column, self.evaluate_location_scale(positions))
            if len(positions) >= self.x_ndim:
                log_jacobian = log_jacobian + log_slope
            positions.append(position % 1 if transform.is_periodic else position.clip(0, 1))
        return positions, log_jacobian

    def inverse(self, positions: Sequence[Array]) -> list[Array]:
        """Return the values of y at `positions` on all the axes."""
        return [
            self.transforms[axis].inverse(
                positions[axis], self.evaluate_location_scale(positions[:axis])
            )
            for axis in range(self.x_ndim, len(self.transforms))
        ]

    def compute_central_slopes(self) -> Array:
        """Return the slope of each y axis at the middle of the unit box, of shape (member, y).

        In the frame of a fit with `error`, it is the slope at every row. One fit is one member.
        """
        origin, slopes = self.transforms[0].origin, []
        xp = np if np.isscalar(origin) else namespace(origin)
        for transform in self.transforms[self.x_ndim :]:
            centre = transform.inverse(xp.full((1, 1), 0.5), None)
            slopes.append(xp.exp(transform.forward(centre, None)[1] + 0 * centre))
        return xp.concatenate(slopes, axis=1)

    def transform_observations(
        self,
        values: Sequence[Array],
        location_scales: Sequence[LocationScale | None] | None = None,
    ) -> tuple[list[Coordinate], Array]:
        """Return the coordinates at which recorded rows are binned, and their log Jacobian.

        Parameters
        ----------
        values
            A column for each axis.
        location_scales
            For each axis, values at the rows to use instead of its location-scale table.

        Returns
        -------
        coordinates
            For each axis, a position, or an interval if the axis has a quantisation step. In a
            batch, all members or none must have a step on that axis.
        log_jacobian
            Summed over the y axes. It broadcasts to the shape of a column.
        """
        positions: list[Array] = []
        coordinates: list[Coordinate] = []
        log_jacobian = namespace(values[0]).zeros(())
        for axis, (transform, column) in enumerate(zip(self.transforms, values, strict=True)):
            location_scale = (
                location_scales[axis]
                if location_scales
                else self.evaluate_location_scale(positions)
            )
            if has_step(transform):
                start, end, log_slope = _transform_interval(transform, column, location_scale)
                positions.append((start + end) / 2)
                coordinates.append((start, end))
            else:
                position, log_slope = transform.forward(column, location_scale)
                positions.append(position)
                coordinates.append(position)
            if axis >= self.x_ndim:
                log_jacobian = log_jacobian + log_slope
        return coordinates, log_jacobian


def has_step(transform: AxisTransform) -> bool:
    """Return whether `transform.step` is nonzero. A batch with no steps stores the float 0."""
    return bool(getattr(transform.step, "ndim", 0) or transform.step)


def _transform_interval(
    transform: AxisTransform, values: Array, location_scale: LocationScale | None
) -> tuple[Array, Array, Array]:
    """Return the ends of each recorded interval on the unit box, and the log of its mean slope."""
    xp = namespace(values)
    low, high = transform.get_recorded_interval(values)
    start, log_slope = transform.forward(low, location_scale)
    end, _ = transform.forward(high, location_scale)
    if transform.cdf:
        with np.errstate(divide="ignore", invalid="ignore"):
            log_secant = xp.log((end - start) / (high - low))
        return start, end, xp.where(end - start > MIN_SECANT_WIDTH, log_secant, log_slope)
    if transform.is_periodic:
        return start, end, log_slope
    return start.clip(0, 1), end.clip(0, 1), log_slope

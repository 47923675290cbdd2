"""Conversions between the frames of single fits and one frame with a leading member axis.

A member that lacks an optional part gets a neutral one in a batch: the identity CDF, a `log_span`
of (0, 0), or `wide_steps` of infinity. `unstack_frames` removes these and all padding.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fieldfit.frames.axis_transform import AxisTransform
from fieldfit.frames.cdf_transform import CdfTransform, MemberScalar
from fieldfit.frames.frame import Frame, has_step
from fieldfit_kernels.backend import Array, namespace, to_host

IDENTITY_CDF = CdfTransform(np.arange(2.0), np.ones(2))


def get_batch_key(frame: Frame) -> Hashable:
    """Return a key that is equal for the single frames that `stack_frames` can combine."""
    axis_keys = tuple(
        (
            transform.low,
            transform.high,
            transform.is_periodic,
            has_step(transform),
            transform.tails is None,
            transform.extrapolation is None,
            transform.polynomial is None,
            getattr(transform.location_scale, "shape", None),
        )
        for transform in frame.transforms
    )
    return frame.name, frame.x_ndim, axis_keys


def stack_frames(frames: Sequence[Frame], xp: ModuleType = np) -> Frame:
    """Combine single `frames` with equal `get_batch_key` into a batch of `xp` arrays."""
    by_axis = zip(*(frame.transforms for frame in frames), strict=True)
    stacked = replace(frames[0], transforms=tuple(map(_stack_transforms, by_axis)))
    return map_frame_arrays(stacked, xp.asarray)


def select_frames(frame: Frame, indices: Array) -> Frame:
    """Return the members `indices` of the batch `frame`."""
    indices = namespace(frame.transforms[0].origin).asarray(indices)
    return map_frame_arrays(frame, lambda array: array[indices])


def select_transforms(transform: AxisTransform, indices: Array) -> AxisTransform:
    """Return the members `indices` of the batch `transform`."""
    indices = namespace(transform.origin).asarray(indices)
    return map_transform_arrays(transform, lambda array: array[indices])


def iter_groups(flags: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each distinct row of `flags`, (member, flag), with the members that have it."""
    codes = flags @ 2 ** np.arange(flags.shape[1])
    for code in np.unique(codes):
        members = np.flatnonzero(codes == code)
        yield flags[members[0]], members


def unstack_frames(frame: Frame) -> list[Frame]:
    """Return each member of the batch `frame` as a single frame, with NumPy arrays."""
    by_axis = map(_unstack_transform, map_frame_arrays(frame, to_host).transforms)
    return [Frame(frame.name, member, frame.x_ndim) for member in zip(*by_axis, strict=True)]


def map_frame_arrays(frame: Frame, function: Callable[[Array], Array]) -> Frame:
    """Apply `function` to every array of `frame`."""
    return replace(
        frame,
        transforms=tuple(
            map_transform_arrays(transform, function) for transform in frame.transforms
        ),
    )


def map_transform_arrays(
    transform: AxisTransform, function: Callable[[Array], Array]
) -> AxisTransform:
    """Apply `function` to every array of `transform`."""

    def apply(field: MemberScalar | None) -> Array:
        return function(field) if getattr(field, "ndim", 0) else field

    cdf, log_span = transform.cdf, transform.log_span
    if cdf:
        cdf = CdfTransform(*map(apply, (cdf.knots, cdf.shape, cdf.below, cdf.above, cdf.power)))
    return replace(
        transform,
        origin=apply(transform.origin),
        unit=apply(transform.unit),
        log_span=log_span and (apply(log_span[0]), apply(log_span[1])),
        cdf=cdf,
        location_scale=apply(transform.location_scale),
        step=apply(transform.step),
        wide_steps=apply(transform.wide_steps),
        tails=_map_record(transform.tails, apply),
        extrapolation=_map_record(transform.extrapolation, apply),
        polynomial=_map_record(transform.polynomial, apply),
    )


def _stack_transforms(transforms: Sequence[AxisTransform]) -> AxisTransform:
    first = transforms[0]
    log_span = cdf = location_scale = wide_steps = None
    if any(transform.log_span for transform in transforms):
        spans = np.array([transform.log_span or (0, 0) for transform in transforms], float)
        log_span = spans[:, 0], spans[:, 1]
    if any(transform.cdf for transform in transforms):
        cdf = _stack_cdfs([transform.cdf or IDENTITY_CDF for transform in transforms])
    if first.location_scale is not None:
        location_scale = np.array([transform.location_scale for transform in transforms])
    tables = [transform.wide_steps for transform in transforms]
    if width := max((table.shape[1] for table in tables if table is not None), default=0):
        wide_steps = np.full((len(tables), 3, width), np.inf)
        for padded, table in zip(wide_steps, tables, strict=True):
            if table is not None:
                padded[:, : table.shape[1]] = table
    return replace(
        first,
        origin=np.array([transform.origin for transform in transforms], float),
        unit=np.array([transform.unit for transform in transforms], float),
        log_span=log_span,
        cdf=cdf,
        location_scale=location_scale,
        step=np.array([each.step for each in transforms], float) if has_step(first) else 0.0,
        wide_steps=wide_steps,
        tails=_stack_records([each.tails for each in transforms]),
        extrapolation=_stack_records([each.extrapolation for each in transforms]),
        polynomial=_stack_records([each.polynomial for each in transforms]),
    )


def _map_record[T: NamedTuple](record: T | None, function: Callable[[Array], Array]) -> T | None:
    return None if record is None else record._make(map(function, record))


def _stack_records[T: NamedTuple](records: Sequence[T | None]) -> T | None:
    """Add a member axis to named tuples of arrays. Either all of `records` are None or none is."""
    if records[0] is None:
        return None
    return records[0]._make(map(np.array, zip(*filter(None, records), strict=True)))


def _unstack_record[T: NamedTuple](batch: T | None) -> list[T]:
    return [] if batch is None else list(map(batch._make, zip(*batch, strict=True)))


def _stack_cdfs(cdfs: Sequence[CdfTransform]) -> CdfTransform:
    knot_counts = np.array([len(cdf.knots) for cdf in cdfs])[:, None]
    starts = knot_counts.cumsum(axis=0) - knot_counts
    index = starts + np.minimum(np.arange(knot_counts.max()), knot_counts - 1)
    powers = np.empty((len(cdfs), 2))
    for row, cdf in zip(powers, cdfs, strict=True):
        row[:] = cdf.power
    return CdfTransform(
        knots=np.concatenate([cdf.knots for cdf in cdfs], dtype=float)[index],
        shape=np.concatenate([cdf.shape for cdf in cdfs], dtype=float)[index],
        below=np.array([cdf.below for cdf in cdfs], float),
        above=np.array([cdf.above for cdf in cdfs], float),
        power=powers,
    )


def _unstack_transform(batch: AxisTransform) -> list[AxisTransform]:
    member_count = len(batch.origin)  # type: ignore[arg-type]
    absent: list[Array] = [None] * member_count
    log_spans = wide_steps = absent
    if batch.log_span:
        spans = np.stack(batch.log_span, axis=1).tolist()
        log_spans = [tuple(span) if any(span) else None for span in spans]
    if batch.wide_steps is not None:
        widths = np.isfinite(batch.wide_steps[:, 0]).sum(axis=1)
        wide_steps = [
            table[:, :width] if width else None
            for table, width in zip(batch.wide_steps, widths, strict=True)
        ]
    return list(
        map(
            AxisTransform,
            _to_floats(batch.origin, member_count),
            _to_floats(batch.unit, member_count),
            repeat(batch.low),
            repeat(batch.high),
            repeat(batch.is_periodic),
            log_spans,
            _unstack_cdf(batch.cdf) if batch.cdf else absent,
            absent if batch.location_scale is None else batch.location_scale,
            _to_floats(batch.step, member_count),
            wide_steps,
            _unstack_record(batch.tails) or absent,
            _unstack_record(batch.extrapolation) or absent,
            _unstack_record(batch.polynomial) or absent,
        )
    )


def _unstack_cdf(batch: CdfTransform) -> list[CdfTransform | None]:
    knots, shape = batch.knots, batch.shape
    knot_counts = 1 + (knots < knots[:, -1:]).sum(axis=1)
    below, above = (_to_floats(mass, len(knots)) for mass in (batch.below, batch.above))
    powers = np.broadcast_to(batch.power, (len(knots), 2))
    is_identity = (knot_counts == 2) & (knots[:, 0] == 0) & (knots[:, 1] == 1)
    is_identity &= (shape[:, 0] == shape[:, 1]) & (batch.below + batch.above == 0)
    return [
        None
        if is_identity[member]
        else CdfTransform(
            knots[member, :count],
            shape[member, :count],
            below[member],
            above[member],
            powers[member],
        )
        for member, count in enumerate(knot_counts.tolist())
    ]


def _to_floats(scalar: MemberScalar, member_count: int) -> list[float]:
    return list(np.broadcast_to(scalar, member_count).tolist())

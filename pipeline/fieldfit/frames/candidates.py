"""The candidate frames of a batch of datasets. The search chooses among them by evidence."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fieldfit.config.settings import Settings
from fieldfit.frames.adaptive import FrameCandidate, fit_adaptive_frames
from fieldfit.frames.batching import iter_groups, map_frame_arrays
from fieldfit.frames.cdf_transform import CdfTransform
from fieldfit.frames.estimation.tail_transform import choose_tail_masses
from fieldfit.frames.frame import AxisTransform, Frame
from fieldfit.frames.outer_models import add_outer_models
from fieldfit.frames.transformed_rows import TransformedRows
from fieldfit.observations import PreparedBatch
from fieldfit_kernels.backend import get_device_namespace, namespace, to_host


def build_frame_candidates(batch: PreparedBatch, settings: Settings) -> list[TransformedRows]:
    """Fit the frames that `settings.frame` allows to every member of `batch`.

    Returns
    -------
    list of TransformedRows
        One entry for each kind of frame, with the members that have it. Every member is in at
        least one. A member's frames are in the same order whatever the other members are: the box,
        and then those of `fieldfit.frames.adaptive`.
    """
    candidates = []
    for y_bounds, members in batch.iter_bound_groups():
        box_frame = build_box_frame(batch, settings, y_bounds)
        box = FrameCandidate(np.arange(len(batch)), box_frame, (None,) * len(settings.axes))
        candidates += _extend_box(box.select_members(members), batch, settings)
    return candidates


def _extend_box(
    box: FrameCandidate, batch: PreparedBatch, settings: Settings
) -> list[TransformedRows]:
    """Return the candidates of the members of `box`, which share their bounds."""
    adaptive = []
    if settings.frame == "adaptive":
        adaptive = fit_adaptive_frames(box, batch, settings)
        covered = [member for candidate in adaptive for member in candidate.members.tolist()]
        box = box.select_members(np.setdiff1d(box.members, covered))
    elif settings.frame == "auto" and not batch.validated.has_mask:
        adaptive = fit_adaptive_frames(box, batch, settings)
    candidates = [box, *adaptive]
    if settings.is_indirect:  # a tail's model would follow imputed or blurred values
        candidates = [_remove_tail_models(each) for each in candidates if len(each.members)]
    elif settings.frame != "box" and not batch.validated.has_mask:
        candidates = add_outer_models(candidates, batch, settings)
    return [
        TransformedRows(
            batch,
            part.members,
            part.frame,
            np.full(len(part.members), part.cost),
            part.location_scales,
        )
        for candidate in candidates
        for part in _split_by_steps(candidate)
    ]


def build_box_frame(batch: PreparedBatch, settings: Settings, y_bounds: Sequence[float]) -> Frame:
    """Return the frame that is linear between the bounds, or across the rows with tails outside."""
    transforms = []
    for axis, name in enumerate(settings.axes):
        (low, high), steps = settings.get_limits(name), batch.steps[:, axis]
        if name == settings.y[-1]:
            low, high = y_bounds
        minimum, maximum = batch.ranges[:, axis].T
        start = np.where(np.isfinite(low), low, minimum - steps / 2)
        end = np.where(np.isfinite(high), high, maximum + steps / 2)
        cdf = None
        if name in settings.y and np.isinf(high - low):
            knots = np.tile([0.0, 1.0], (len(batch), 1))
            masses = choose_tail_masses(batch.validated.effective_row_counts)
            below, above = (masses if np.isinf(bound) else 0.0 for bound in (low, high))
            cdf = CdfTransform(knots, np.ones(knots.shape), below, above)
        transforms.append(
            AxisTransform(
                origin=start,
                unit=end - start,
                low=low,
                high=high,
                is_periodic=settings.is_periodic(name),
                cdf=cdf,
                step=steps,
                wide_steps=batch.wide_steps[axis],
            )
        )
    frame = Frame("box", tuple(transforms), len(settings.x))
    return map_frame_arrays(frame, get_device_namespace(batch.validated.device).asarray)


def _remove_tail_models(candidate: FrameCandidate) -> FrameCandidate:
    transforms = tuple(replace(each, tails=None) for each in candidate.frame.transforms)
    return replace(candidate, frame=replace(candidate.frame, transforms=transforms))


def _split_by_steps(candidate: FrameCandidate) -> Iterator[FrameCandidate]:
    """Split `candidate` so that on each axis either all members have a step or none does."""
    steps = [transform.step for transform in candidate.frame.transforms]
    for has_steps, indices in iter_groups(to_host(namespace(steps[0]).stack(steps, axis=1)) > 0):
        part = candidate.select_members(indices)
        transforms = tuple(
            transform if has_step else replace(transform, step=0.0, wide_steps=None)
            for transform, has_step in zip(part.frame.transforms, has_steps, strict=True)
        )
        yield replace(part, frame=replace(part.frame, transforms=transforms))

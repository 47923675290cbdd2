"""Adds to each candidate frame what its density does beyond the rows."""

from collections.abc import Sequence
from dataclasses import replace

from fieldfit.config.settings import Settings
from fieldfit.frames.adaptive import FrameCandidate
from fieldfit.frames.estimation.edge_trend import fit_extrapolation
from fieldfit.frames.estimation.tail_shape import (
    add_tail_model,
    fit_tail_model,
    standardize_tail_model,
)
from fieldfit.frames.extrapolation import Extrapolation
from fieldfit.frames.tail_model import TailModel
from fieldfit.observations import Marginal, PreparedBatch
from fieldfit_kernels.backend import namespace


def add_outer_models(
    candidates: Sequence[FrameCandidate], batch: PreparedBatch, settings: Settings
) -> list[FrameCandidate]:
    """Return `candidates`, the first of which is the box, with each y's tails and extrapolation."""
    box, candidates = candidates[0].frame, [each for each in candidates if len(each.members)]
    for axis in range(box.x_ndim, len(box.transforms)):
        if box.transforms[axis].cdf:
            model = fit_tail_model(batch.marginals[axis])
            candidates = [
                _add_tails(each, axis, batch.marginals[axis], model) for each in candidates
            ]
        is_periodic = [transform.is_periodic for transform in box.transforms]
        is_free = not is_periodic[axis] and not settings.has_fixed_cells(settings.axes[axis])
        if is_free and not all(is_periodic[: box.x_ndim]):
            extrapolation = fit_extrapolation(batch, axis, is_periodic[: box.x_ndim])
            candidates = [_add_extrapolation(each, axis, extrapolation) for each in candidates]
    return candidates


def _add_extrapolation(
    candidate: FrameCandidate, axis: int, model: Extrapolation
) -> FrameCandidate:
    members = namespace(model.edge).asarray(candidate.members)
    model = Extrapolation(*(field[members] for field in model))
    transform = replace(candidate.frame.transforms[axis], extrapolation=model)
    return candidate.replace_axis(axis, transform, candidate.location_scales[axis])


def _add_tails(
    candidate: FrameCandidate, axis: int, marginal: Marginal, model: TailModel
) -> FrameCandidate:
    """Add `model`, which was fitted to `marginal`, unless the axis has tails for its residuals."""
    xp, transform = namespace(marginal.values), candidate.frame.transforms[axis]
    if transform.tails:
        return candidate
    members = xp.asarray(candidate.members)
    ranges = xp.stack([marginal.values[:, 0], marginal.values[:, -1]], axis=1)[members]
    model = standardize_tail_model(transform, TailModel(*(each[members] for each in model)), ranges)
    return candidate.replace_axis(axis, add_tail_model(transform, model))

"""Draws of whole distributions: the field's, the frame's uncertainty, and the point masses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fieldfit.distributions.mixture import MixtureDistribution
from fieldfit.errors import InputError
from fieldfit.fitting.atom_shares import tabulate_atom_shares
from fieldfit.fitting.result import FitResult
from fieldfit.posterior.chains import ChainDiagnostics, ChainPlan, Chains, diagnose_chains
from fieldfit.posterior.frame_uncertainty import LocationScaleUncertainty
from fieldfit.posterior.models import ModelBatch, iter_model_batches
from fieldfit.posterior.tail_uncertainty import TailUncertainty
from fieldfit_kernels.backend import Array, Device, get_device_namespace, to_host

MAX_TOTAL_SHARE = 1 - 1e-12
"""The continuous part keeps a positive mass, so that its log density stays finite."""


def check_can_sample(fit: FitResult) -> None:
    """Raise `InputError` if `fit` has no posterior to draw from."""
    if (name := fit.settings.parametrization) != "softmax":
        raise InputError(
            f"Draws need parametrization='softmax', and this fit has {name!r}. Fit it with softmax."
        )
    if not np.isfinite(fit.distribution.continuous.values).all():
        raise InputError(f"There is no posterior to draw from. {fit.report.message}")


class DrawCompleter:
    """Turns draws of one fit's field into the `parameters` of its distribution."""

    def __init__(
        self, fit: FitResult, plan: ChainPlan, seed: int, device: Device, max_trace_count: int
    ) -> None:
        self._fit, self._plan, self._xp = fit, plan, get_device_namespace(device)
        self._rng = np.random.default_rng(seed).spawn(1)[0]
        continuous = fit.distribution.continuous
        self._uncertainties = [
            LocationScaleUncertainty(
                continuous.frame, axis, continuous.values, fit.problem.counts, self._xp
            )
            for axis, transform in enumerate(continuous.frame.transforms)
            if transform.location_scale is not None
        ]
        (tail_rng,) = self._rng.spawn(1)
        self._tails = TailUncertainty(continuous.frame, continuous.values, tail_rng, self._xp)
        self._atom_chains = None
        if fit.atom_fit:  # the shares' posterior is independent of the field's
            (batch,) = iter_model_batches([fit.atom_fit.problem], [seed + 1], device)
            values = [fit.atom_fit.distribution.continuous.values]
            self._atom_chains = Chains(batch, values, plan, max_trace_count)
            self._atom_blocks = self._atom_chains.iter_blocks()

    def complete_draws(self, values: Array) -> tuple[Array, ...]:
        """Return the parameters for the next block of `values`, each with a leading draw axis."""
        for uncertainty in self._uncertainties:
            values = uncertainty.perturb(values, self._rng)
        values = self._tails.perturb(values)
        if not isinstance(self._fit.distribution, MixtureDistribution):
            return (values,)
        shares = self._sample_shares(self._fit.distribution, len(values))
        return values, self._xp.asarray(shares)

    def diagnose_draws(self, field_traces: np.ndarray) -> ChainDiagnostics:
        """Return the diagnostics of `field_traces` and of the chains of the point masses."""
        if self._atom_chains:
            field_traces = np.concatenate([field_traces, self._atom_chains.collect_traces()[0]])
        return diagnose_chains(field_traces, self._plan.draw_count)

    def _sample_shares(self, mixture: MixtureDistribution, draw_count: int) -> np.ndarray:
        if atom_fit := self._fit.atom_fit:
            draws = to_host(next(self._atom_blocks).values[0])
            fitted = atom_fit.distribution.continuous
            frame = mixture.continuous.frame
            return np.array([tabulate_atom_shares(replace(fitted, values=d), frame) for d in draws])
        shares, continuous_count = mixture.point_masses.shares, self._fit.problem.counts.sum()
        if shares.ndim > 1:  # shares over x have no fit only if one point mass holds every row
            return np.stack([shares] * draw_count)
        counts = np.append(shares * continuous_count / (1 - shares.sum()), continuous_count)
        return self._rng.dirichlet(counts, draw_count)[:, :-1] * MAX_TOTAL_SHARE


class DrawBatch:
    """The posterior draws of the `fits` at `batch.indices`."""

    def __init__(
        self,
        fits: Sequence[FitResult],
        batch: ModelBatch,
        draw_count: int,
        device: Device,
        max_trace_count: int,
    ) -> None:
        members = [fits[index] for index in batch.indices]
        self.plan = ChainPlan.from_draw_count(draw_count, batch.model.lattice.size, device)
        fitted_values = [fit.distribution.continuous.values for fit in members]
        self._chains = Chains(batch, fitted_values, self.plan, max_trace_count)
        self._completers = [
            DrawCompleter(fit, self.plan, batch.seed, device, max_trace_count) for fit in members
        ]

    def iter_blocks(self) -> Iterator[tuple[int, tuple[Array, ...], Array]]:
        """Yield a member, the parameters of its next draws, and the indices of their priors."""
        for block in self._chains.iter_blocks():
            for member, completer in enumerate(self._completers):
                parameters = completer.complete_draws(block.values[member])
                yield member, parameters, block.prior_indices[member]

    def diagnose_members(self) -> list[ChainDiagnostics]:
        """Return each member's diagnostics, once `iter_blocks` is exhausted."""
        pairs = zip(self._completers, self._chains.collect_traces(), strict=True)
        return [completer.diagnose_draws(traces) for completer, traces in pairs]

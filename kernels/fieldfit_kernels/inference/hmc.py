"""Hamiltonian Monte Carlo over the field and a finite set of priors, for a batch of posteriors.

A chain's state is a prior and the white coordinates (u) of its `LaplaceApproximation`. It first
proposes another prior with the same u, and then a trajectory of u. The Gaussian part of the energy
is a rotation of u and its momentum, which is solved exactly, so steps are needed only for the rest.
Both proposals pass a Metropolis test on the true energy.

The batch axis holds (member, chain), chain last. All members use the same random numbers, which are
those that each would get alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fieldfit_kernels.arrays.batch import append_axes, dot, select_members
from fieldfit_kernels.arrays.threads import configure_threads
from fieldfit_kernels.backend import Array, namespace, to_host
from fieldfit_kernels.inference.laplace import LaplaceApproximation, PosteriorModel

TRAJECTORY_ANGLE = 1.8
"""A rotation by π/2 makes a Gaussian draw independent. A little more makes up for rejections."""
ANGLE_JITTER, LOG_STEP_JITTER = 0.2, 0.4
"""Trajectories vary at random. One of shorter steps frees a chain that has met a steep slope."""
TARGET_REJECTION_RATE = 0.1
INITIAL_STEP_COUNT, STEP_COUNT_LIMITS = 3.0, (1.4, 100.0)
"""The median number of steps in a trajectory, which the warm-up tunes for each member."""
UNIFORM_PROPOSAL_SHARE = 0.2
"""The share of proposed priors that ignore their estimated probability, in case that is wrong."""
WEIGHING_CHAIN_COUNT = 4
"""The number of chains from which the warm-up estimates the priors' probabilities."""


@dataclass(frozen=True)
class Draw:
    """One draw from every chain."""

    prior_index: Array
    """(member, chain)."""
    field: Array
    """(member, chain, *lattice.shape)."""


@dataclass(frozen=True)
class _ChainState:
    """Every array has a leading axis of (member, chain)."""

    prior_index: Array
    u: Array
    field: Array
    """Without the weak modes."""
    energy: Array


def sample_posterior(
    model: PosteriorModel, chain_count: int, warm_up_count: int, seed: int
) -> Iterator[Draw]:
    """Yield draws without end, from `chain_count` chains for each member of `model`.

    The first `warm_up_count` trajectories tune the proposals and are not yielded. Each of those
    takes a round trip from a GPU, and later ones take none.
    """
    sampler = _HmcSampler(model, chain_count, seed)
    step_counts = np.full(model.member_count, INITIAL_STEP_COUNT)
    squared_angles, rejection_rates = [], []
    for count in range(1, warm_up_count + 1):
        angles, acceptance = sampler.advance_chains(step_counts, sampler.sample_noise())
        squared_angles.append(angles**2)
        rejection_rates.append(1 - to_host(acceptance).reshape(-1, chain_count).mean(axis=1))
        # The rejection rate is about proportional to the squared angle of a step.
        recent = slice(count // 3, None)
        rate = np.sum(rejection_rates[recent], axis=0) / np.sum(squared_angles[recent], axis=0)
        step_counts = TRAJECTORY_ANGLE * np.sqrt(rate / TARGET_REJECTION_RATE)
        step_counts = step_counts.clip(*STEP_COUNT_LIMITS)
        if count in (warm_up_count // 3, 2 * warm_up_count // 3):
            sampler.update_prior_weights()
    while True:
        noise = sampler.sample_noise()
        sampler.advance_chains(step_counts, noise)
        yield sampler.complete_draw(noise)


class _HmcSampler:
    """The chains of a `PosteriorModel`, and the moves that advance them."""

    def __init__(self, model: PosteriorModel, chain_count: int, seed: int) -> None:
        self.model, self.chain_count, self.ndim = model, chain_count, model.lattice.ndim
        self.xp = xp = namespace(model.weak_slope)
        self.host_rng = np.random.default_rng(seed)
        self.device_rng = xp.random.default_rng(int(self.host_rng.integers(2**63)))
        batch = xp.arange(model.member_count * chain_count)
        self.member_index, self.chain_index = batch // chain_count, batch % chain_count
        self.objective = select_members(model.objective, self.member_index)

        u = xp.zeros_like(self.objective.scale)
        self.prior_weights = self._compute_prior_probabilities(u[::chain_count]) / 2
        """Proportional to each prior's estimated posterior probability, (member, prior)."""
        prior_index = self._sample_prior_indices(self.prior_weights)
        self.state = self._evaluate_state(self._select_priors(prior_index), prior_index, u)

    def sample_noise(self) -> Array:
        """Return white noise, (chain, *mode_shape): momenta in a box, and weak modes beyond it."""
        return self.device_rng.standard_normal((self.chain_count, *self.model.lattice.mode_shape))

    def update_prior_weights(self) -> None:
        """Improve `prior_weights`, which start as the Laplace approximation's."""
        for chain in range(min(WEIGHING_CHAIN_COUNT, self.chain_count)):
            u = self.state.u[chain :: self.chain_count]
            self.prior_weights += self._compute_prior_probabilities(u)

    def advance_chains(self, step_counts: np.ndarray, noise: Array) -> tuple[np.ndarray, Array]:
        """Move every chain. Return each member's step angle, and each acceptance probability."""
        step_counts = np.ceil(step_counts * self.host_rng.lognormal(0, LOG_STEP_JITTER))
        total_angle = TRAJECTORY_ANGLE * (1 + self.host_rng.uniform(-ANGLE_JITTER, ANGLE_JITTER))
        angles = total_angle / step_counts
        momentum = noise[(..., *map(slice, self.objective.lattice.mode_shape))][self.chain_index]
        with np.errstate(all="ignore"), configure_threads(self.model.lattice.size):
            if self.model.prior_count > 1:
                self._propose_prior()
            return angles, self._propose_trajectory(momentum, step_counts, angles)

    def complete_draw(self, noise: Array) -> Draw:
        """Return the chains' fields, with the weak modes drawn from their Gaussian by `noise`."""
        model, state = self.model, self.state
        scale = model.weak_scale[self.member_index * model.prior_count + state.prior_index]
        z = scale * model.weak_slope[self.member_index]
        z += noise[self.chain_index]
        field = state.field + model.lattice.to_cells(z, scale)
        shape = (model.member_count, self.chain_count)
        return Draw(state.prior_index.reshape(shape), field.reshape(shape + model.lattice.shape))

    def _compute_prior_probabilities(self, u: Array) -> Array:
        """Return the probability of each prior given one `u` for each member, (member, prior)."""
        xp, model = self.xp, self.model
        members = xp.arange(model.member_count * model.prior_count) // model.prior_count
        with np.errstate(all="ignore"):
            iterate = model.laplace.evaluate(select_members(model.objective, members), u[members])
            energy = xp.fmin(iterate.energy, np.finfo(float).max).reshape(-1, model.prior_count)
        odds = xp.exp(energy.min(axis=1, keepdims=True) - energy)
        return odds / odds.sum(axis=1, keepdims=True)

    def _propose_prior(self) -> None:
        weights, members = self.prior_weights, self.member_index
        proposal = weights * ((1 - UNIFORM_PROPOSAL_SHARE) / weights.sum(axis=1, keepdims=True))
        proposal += UNIFORM_PROPOSAL_SHARE / self.model.prior_count
        prior_index, current = self._sample_prior_indices(proposal), self.state
        proposed = self._evaluate_state(self._select_priors(prior_index), prior_index, current.u)
        ratio = proposal[members, current.prior_index] / proposal[members, prior_index]
        self._accept_or_reject(proposed, self.xp.log(ratio))

    def _propose_trajectory(
        self, momentum: Array, step_counts: np.ndarray, angles: np.ndarray
    ) -> Array:
        """Integrate each member's `step_counts` steps. Its angles are zero after the last."""
        steps = np.arange(step_counts.max() + 1)[:, None]
        kicks = angles * (steps < step_counts)
        rotations = (kicks + np.roll(kicks, 1, axis=0)) / 2  # half a step at each end
        schedule = np.stack([np.cos(rotations), np.sin(rotations), kicks], axis=1)
        schedule = append_axes(self.xp.asarray(schedule.repeat(self.chain_count, -1)), self.ndim)

        laplace, u = self._select_priors(self.state.prior_index), self.state.u
        initial_kinetic_energy = dot(momentum, momentum, self.ndim) / 2
        for step, (cosine, sine, kick) in enumerate(schedule, 1):
            u, momentum = cosine * u + sine * momentum, cosine * momentum - sine * u
            if step < len(schedule):
                momentum -= kick * laplace.compute_residual_gradient(self.objective, u)
        proposed = self._evaluate_state(laplace, self.state.prior_index, u)
        kinetic_energy = dot(momentum, momentum, self.ndim) / 2
        return self._accept_or_reject(proposed, initial_kinetic_energy - kinetic_energy)

    def _accept_or_reject(self, proposed: _ChainState, log_ratio: Array) -> Array:
        """Apply the Metropolis test. `log_ratio` holds its terms other than the energy."""
        xp, current = self.xp, self.state
        acceptance = xp.exp(xp.minimum(log_ratio + current.energy - proposed.energy, 0))
        is_accepted = self._sample_uniform() < acceptance
        field_mask = append_axes(is_accepted, self.ndim)
        self.state = _ChainState(
            xp.where(is_accepted, proposed.prior_index, current.prior_index),
            current.u if proposed.u is current.u else xp.where(field_mask, proposed.u, current.u),
            xp.where(field_mask, proposed.field, current.field),
            xp.where(is_accepted, proposed.energy, current.energy),
        )
        return xp.where(acceptance > 0, acceptance, 0)

    def _evaluate_state(
        self, laplace: LaplaceApproximation, prior_index: Array, u: Array
    ) -> _ChainState:
        iterate = laplace.evaluate(self.objective, u)
        return _ChainState(prior_index, u, iterate.field, iterate.energy)

    def _select_priors(self, prior_index: Array) -> LaplaceApproximation:
        flat_index = self.member_index * self.model.prior_count + prior_index
        return select_members(self.model.laplace, flat_index)

    def _sample_prior_indices(self, weights: Array) -> Array:
        cumulative = weights.cumsum(axis=1)[self.member_index]
        threshold = self._sample_uniform() * cumulative[:, -1]
        return (cumulative < threshold[:, None]).sum(axis=1)

    def _sample_uniform(self) -> Array:
        return self.device_rng.random(self.chain_count)[self.chain_index]

"""Measure the coverage of 90% bands, and the time of draws.

python benchmarks/draws.py [coverage | speed]
"""

import sys
import time
from functools import reduce

import numpy as np
from scipy import fft, stats
from threadpoolctl import threadpool_limits

import fieldfit as ff

PRIOR = ff.Matern(length=0.25, amplitude=1.5, smoothness=2.5)


def measure_prior_coverage(shape, row_count, rng, draw_count=1000):
    """Return the fraction of cells covered, for a truth drawn from the prior of the fit."""
    eigenvalues = [(2 * n * np.sin(np.pi * np.arange(n) / (2 * n))) ** 2 for n in shape]
    precisions = 2 * PRIOR.smoothness + PRIOR.length**2 * reduce(np.add.outer, eigenvalues)
    variances = precisions ** -(PRIOR.smoothness + len(shape) / 2)
    modes = PRIOR.amplitude * np.sqrt(variances / variances.mean()) * rng.normal(size=shape)
    truth = np.exp(fft.idctn(modes, norm="ortho"))
    truth /= truth.mean(axis=-1, keepdims=True)
    names = ["x", "y"][-len(shape) :]
    grids = np.meshgrid(*((np.arange(n) + 0.5) / n for n in shape), indexing="ij")
    cells = {name: grid.ravel() for name, grid in zip(names, grids, strict=True)}
    indices = rng.choice(truth.size, row_count, p=truth.ravel() / truth.sum())
    density = ff.fit(
        {name: values[indices] for name, values in cells.items()},
        y="y",
        x=names[:-1],
        bounds=dict.fromkeys(names, (0, 1)),
        grid=dict(zip(names, shape, strict=True)),
        prior=PRIOR,
        boundary="reflect",
        frame="box",
        resolution=0,
    )
    return compute_covered_fraction(density, cells, truth.ravel(), rng, draw_count)


def compute_covered_fraction(density, points, truth, rng, draw_count):
    lower, upper = density.posterior(draw_count, int(rng.integers(2**31))).band(points)
    return np.mean((lower <= truth) & (truth <= upper))


def build_two_branches(x):
    return [
        (0.5, stats.norm(np.sin(6 * x), 0.15 + 0.2 * x)),
        (0.5, stats.norm(-x, 0.15 + 0.2 * x)),
    ]


TRUTHS = {
    "normal": lambda x: [(1, stats.norm())],
    "two bumps": lambda x: [(0.7, stats.norm()), (0.3, stats.norm(3.5, 0.5))],
    "narrow on wide": lambda x: [(0.8, stats.norm()), (0.2, stats.norm(0.5, 0.12))],
    "gamma": lambda x: [(1, stats.gamma(3))],
    "log-normal": lambda x: [(1, stats.lognorm(0.8))],
    "Student's t": lambda x: [(1, stats.t(3))],
    "widening, given x": lambda x: [(1, stats.norm(np.sin(4 * x), 0.2 + 0.6 * x))],
    "skewed, given x": lambda x: [(1, stats.gamma(3 + 5 * x))],
    "two branches, given x": build_two_branches,
}
"""Each is a list of weights and components at x."""


def sample_truth(truth, count, rng):
    """Return rows drawn from a truth, and its density at each."""
    x = rng.random(count)
    weights, components = zip(*truth(x), strict=True)
    samples = [part.rvs(count, random_state=rng) for part in components]
    y = np.choose(rng.choice(len(components), count, p=weights), samples)
    return {"x": x, "y": y}, np.dot(weights, [part.pdf(y) for part in components])


def measure_default_coverage(name, row_count, rng, draw_count=1000):
    """Return the fraction of new rows at which the band of a default fit contains the truth."""
    table, _ = sample_truth(TRUTHS[name], row_count, rng)
    density = ff.fit(table, y="y", x=["x"] * ("given x" in name))
    return compute_covered_fraction(
        density, *sample_truth(TRUTHS[name], 1000, rng), rng, draw_count
    )


def print_coverage(rng):
    def format_coverage(trials):
        return f"{np.mean(trials):.1%} ± {stats.sem(trials):.1%}"

    print("| truth from the prior | rows | trials | covered |\n| --- | --- | --- | --- |")
    for shape, row_count, trials in (((64,), 30, 100), ((64,), 1000, 100), ((12, 24), 500, 40)):
        results = [measure_prior_coverage(shape, row_count, rng, 480) for _ in range(trials)]
        cells = " × ".join(map(str, shape))
        print(f"| {cells} cells | {row_count:,} | {trials} | {format_coverage(results)} |")
    print("\n| default settings | 200 rows | 2,000 rows |\n| --- | --- | --- |")
    mean_coverages = []
    for name in TRUTHS:
        trials = 6 if "given x" in name else 16
        results = [
            [measure_default_coverage(name, n, rng, 480) for _ in range(trials)]
            for n in (200, 2000)
        ]
        mean_coverages.append(np.mean(results, axis=1))
        print(f"| {name} | {' | '.join(map(format_coverage, results))} |", flush=True)
    print(f"| mean | {' | '.join(f'{mean:.1%}' for mean in np.mean(mean_coverages, axis=0))} |\n")


def print_speed(rng):
    bumps, _ = sample_truth(TRUTHS["two bumps"], 1000, rng)
    branches, _ = sample_truth(build_two_branches, 10_000, rng)
    rough = ff.Matern(length=0.2, amplitude=3, smoothness=1.5)
    fits = {
        "p(y), default, 1,000 rows": ff.fit(bumps, y="y"),
        "p(y given x), 128², 10,000 rows": ff.fit(branches, y="y", x="x", grid=128),
        "the same, a given rough prior": ff.fit(branches, y="y", x="x", grid=128, prior=rough),
        "p(x, y), 128², 10,000 rows": ff.fit(branches, y=["x", "y"], grid=128),
    }
    print("| fit | 1,000 draws | effective | R-hat | 400 effective draws |")
    print("| --- | --- | --- | --- | --- |")
    for name, density in fits.items():
        started_at = time.process_time()
        posterior = density.posterior(1000)
        seconds = time.process_time() - started_at
        print(
            f"| {name} | {seconds:.2f} s | {posterior.ess:.0f} | {posterior.r_hat:.3f} "
            f"| {seconds * 400 / posterior.ess:.2f} s |",
            flush=True,
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        for name, print_table in (("coverage", print_coverage), ("speed", print_speed)):
            if name in sys.argv[1:] or len(sys.argv) == 1:
                print_table(np.random.default_rng(0))

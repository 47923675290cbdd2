"""Time `ff.fit` beside SciPy's Newton-CG, on one core and to the same energy.

    python benchmarks/solver.py [--quick]

SciPy is given whitened cosine coordinates, the exact Hessian product, the faster of its two
Newton methods, and the minimum, so that it stops as soon as it is within 0.001 nat. `ff.fit` has to
find out for itself that it is within 0.0001. Both start from the rows. `--quick` leaves out 1024².
"""

import os
import sys
import time
import timeit
from functools import partial

import numpy as np
from scipy import fft, optimize
from threadpoolctl import threadpool_limits

import fieldfit as ff

SIZES = [(64, 300), (256, 10_000), (256, 1_000_000), (1024, 100_000)]
ENERGY_TOLERANCE = 1e-3
STIFF_PRIOR = ff.Laplacian((0.3, 0.9, 0.9, 0.3), {"x": 0.04, "y": 0.005})


def sample_two_ridges(rows, rng):
    """A narrow ridge that winds, beside one that widens."""
    x = rng.beta(2, 2, rows)
    winding = rng.normal(0.35 + 0.15 * np.sin(6 * x), 0.04)
    widening = rng.normal(0.7, 0.03 + 0.05 * x)
    return x, np.where(rng.random(rows) < 0.3 + 0.4 * x, winding, widening).clip(0, 1)


def sample_fork(rows, rng):
    """Heavy-tailed branches that part as x grows, with most rows at small x."""
    x = rng.beta(1, 2.5, rows)
    branch = rng.choice([-0.3, 0.1, 0.35], rows, p=[0.5, 0.3, 0.2])
    return x, (0.45 + branch * x + 0.04 * rng.standard_t(4, rows)) % 1


CASES = {
    "two ridges, Laplacian": (sample_two_ridges, STIFF_PRIOR),
    "fork, Matérn 2.5": (sample_fork, ff.Matern(length=0.35, amplitude=4.0, smoothness=2.5)),
}


class Baseline:
    """The lattice problem with reflecting edges, in plain NumPy and SciPy."""

    def __init__(self, x, y, cells, prior):
        self.counts = np.zeros((cells, cells))
        positions = [(values * cells - 0.5).clip(0, cells - 1) for values in (x, y)]
        i, j = (position.astype(int).clip(None, cells - 2) for position in positions)
        a, b = positions[0] - i, positions[1] - j
        for row, row_fraction in ((i, 1 - a), (i + 1, a)):
            for column, column_fraction in ((j, 1 - b), (j + 1, b)):
                self.counts.flat += np.bincount(
                    row * cells + column, row_fraction * column_fraction, cells**2
                )
        self.totals = self.counts.sum(axis=1, keepdims=True)
        second = (2 * cells * np.sin(np.pi / 2 * np.arange(cells) / cells)) ** 2
        if isinstance(prior, ff.Laplacian):
            weights = prior.axis_weights
            laplacian = np.add.outer(weights["x"] * second, weights["y"] * second)
            variances = 1 / np.polyval(prior.coefficients[::-1], laplacian)
        else:
            base = 2 * prior.smoothness + prior.length**2 * np.add.outer(second, second)
            variances = base ** -(prior.smoothness + 1)
            variances *= prior.amplitude**2 / variances.sum()
        self.scale, self.z = cells * np.sqrt(variances), None

    def compute_field(self, z):
        return fft.idctn(self.scale * z.reshape(self.scale.shape), norm="ortho")

    def project_gradient(self, cell_gradient):
        return (self.scale * fft.dctn(cell_gradient, norm="ortho")).ravel()

    def compute_energy_and_gradient(self, z):
        field = self.compute_field(z)
        field -= field.max(axis=1, keepdims=True)
        weights = np.exp(field)
        sums = weights.sum(axis=1, keepdims=True)
        self.z, self.mass = z.copy(), weights / sums
        data = np.vdot(self.totals, np.log(sums / len(field))) - np.vdot(self.counts, field)
        return data + z @ z / 2, z + self.project_gradient(self.totals * self.mass - self.counts)

    def apply_hessian(self, z, vector):
        if not np.array_equal(z, self.z):
            self.compute_energy_and_gradient(z)
        change = self.compute_field(vector)
        change -= np.vecdot(self.mass, change)[:, None]
        return vector + self.project_gradient(self.totals * self.mass * change)

    def minimize_to_target(self, method, target_energy):
        def stop_at_target(intermediate_result):
            if intermediate_result.fun <= target_energy:
                raise StopIteration

        return optimize.minimize(
            self.compute_energy_and_gradient,
            np.zeros(self.scale.size),
            method=method,
            jac=True,
            hessp=self.apply_hessian,
            callback=stop_at_target,
            options={"gtol": 1e-9} if method == "trust-ncg" else {"xtol": 1e-15},
        ).fun


def measure_cpu_time(function):
    """Return the minimum CPU time of as many calls as fit in a second, and the result."""
    times = []
    while sum(times) < 1 and len(times) < 20:
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def fit(x, y, cells, prior, **settings):
    return ff.fit(
        {"x": x, "y": y},
        x="x",
        y="y",
        bounds={"x": (0, 1), "y": (0, 1)},
        grid=cells,
        prior=prior,
        frame="box",
        boundary="reflect",
        resolution=0,
        device="cpu",
        **settings,
    )


def compare_with_scipy(sample_rows, prior, cells, rows):
    problem = (*sample_rows(rows, np.random.default_rng(0)), cells, prior)
    fit(*problem)  # imports
    fit_seconds, density = measure_cpu_time(partial(fit, *problem))
    target_energy = density.energy + ENERGY_TOLERANCE
    runs = [
        measure_cpu_time(
            lambda method=method: Baseline(*problem).minimize_to_target(method, target_energy)
        )
        for method in ("trust-ncg", "Newton-CG")
    ]
    scipy_seconds = min(
        seconds for seconds, energy in runs if abs(energy - density.energy) <= ENERGY_TOLERANCE
    )
    times = f"{scipy_seconds * 1e3:,.1f} | {fit_seconds * 1e3:,.1f}"
    return f"{cells}² | {rows:,} | {times} | {scipy_seconds / fit_seconds:.1f}×"


def main():
    print("| problem | cells | rows | SciPy, ms | ff.fit, ms | ratio |\n" + "| --- " * 6 + "|")
    for name, case in CASES.items():
        for size in SIZES[:-1] if "--quick" in sys.argv else SIZES:
            print(f"| {name} | {compare_with_scipy(*case, *size)} |", flush=True)
    print("\n| parametrization | constraint | steps | ms | times softmax |\n" + "| --- " * 5 + "|")
    problem = (*sample_two_ridges(10_000, np.random.default_rng(0)), 256, STIFF_PRIOR)
    softmax, _ = measure_cpu_time(partial(fit, *problem))
    for name in ("log", "sqrt", "direct"):
        for scheme in ("eliminate", "multiplier"):
            seconds, density = measure_cpu_time(
                partial(fit, *problem, parametrization=name, constraint=scheme)
            )
            steps = density.steps if density.converged else "unconverged"
            print(
                f"| {name} | {scheme} | {steps} | {seconds * 1e3:,.0f} | {seconds / softmax:.1f} |",
                flush=True,
            )


def compare_thread_counts(cells=3000):
    print("\n| threads | seconds |\n| --- | --- |")
    run_fit = partial(
        fit, *sample_two_ridges(100_000, np.random.default_rng(0)), cells, STIFF_PRIOR
    )
    for threads in (1, os.cpu_count()):
        with threadpool_limits(threads):
            print(f"| {threads} | {min(timeit.repeat(run_fit, number=1, repeat=3)):.2f} |")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
    compare_thread_counts()

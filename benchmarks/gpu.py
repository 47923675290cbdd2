"""Measure the GPU targets, in float64, and print a Markdown table: python benchmarks/gpu.py

Each time is the best of a few, after a first run that compiles kernels and makes FFT plans.
The exit status is 1 if the GPU's results differ from the CPU's, and 2 if there is no GPU.
"""

import math
import sys
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import fieldfit as ff
from fieldfit.config.settings import parse_settings
from fieldfit.fitting.batch import fit_many
from fieldfit.fitting.dataset import DatasetCache
from fieldfit_kernels.arrays.batch import dot, multiply_add
from fieldfit_kernels.arrays.softmax import apply_softmax_hessian, softmax
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.backend import DeviceError, get_device_namespace, resolve_device, to_host
from fieldfit_kernels.binning import bin_points
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.objectives.softmax import SoftmaxObjective
from fieldfit_kernels.optimize.minimize import SolverStatus
from fieldfit_kernels.priors import MaternPrior
from fieldfit_kernels.solve import Method, solve

TOLERANCE = Method().tolerance
AMPLITUDE, SMOOTHNESS = 3.0, 2.5


@dataclass(frozen=True)
class Sizes:
    hessian_side: int = 1024
    pass_side: int = 4096
    batch_side: int = 128
    member_count: int = 1000
    batch_rows: int = 10_000
    large_side: int = 4096
    large_rows: int = 1_000_000
    call_count: int = 100
    """How many calls of a short operation are timed together."""
    repeat_count: int = 3


def measure_seconds(function, repeat_count, call_count=1):
    """Return the best time for one call, with the GPU's queue drained, and the last result."""
    synchronize, times = get_device_namespace("gpu").cuda.Device().synchronize, []
    for _ in range(1 + repeat_count):
        synchronize()
        start = time.perf_counter()
        for _ in range(call_count):
            result = function()
        synchronize()
        times.append((time.perf_counter() - start) / call_count)
    return min(times[1:] or times), result


def sample_ridges(rows):
    """Points in the unit square, along two ridges that cross."""
    rng = np.random.default_rng(0)
    x = rng.beta(2, 2, rows)
    ridge = np.where(rng.random(rows) < 0.6, 0.5 + 0.25 * np.cos(5 * x), 0.25 + 0.5 * x)
    return {"x": x, "y": rng.normal(ridge, 0.04 + 0.03 * x).clip(0, 1)}


def build_square_lattice(side):
    return Lattice((Axis(side),), (Axis(side),))


def build_settings(side, length, boundary="reflect"):
    prior = ff.Matern(length=length, amplitude=AMPLITUDE, smoothness=SMOOTHNESS)
    box = {"frame": "box", "bounds": {"x": (0, 1), "y": (0, 1)}, "resolution": 0}
    return {"x": "x", "y": "y", "grid": side, "prior": prior, "boundary": boundary, **box}


def build_problem(xp, lattice, table, lengths):
    """Return the counts and the prior's variances, with one member for each length."""
    points, ones = [xp.asarray(column) for column in table.values()], xp.ones(len(lengths))
    counts = bin_points(lattice, points, xp.ones(len(points[0])))
    prior = MaternPrior(
        xp.asarray(np.c_[lengths, lengths]), AMPLITUDE * ones, SMOOTHNESS * ones, 0 * ones
    )
    return counts * ones[:, None, None], prior.variances(lattice)


def compare_energies(label, on_gpu, on_cpu):
    difference = np.max(np.abs(np.subtract(on_gpu, on_cpu)))
    return f"Energy against the CPU's, {label}", difference, "nats", "≤", TOLERANCE


def measure_hessian_product(xp, sizes):
    lattice = build_square_lattice(sizes.hessian_side)
    energy = SoftmaxObjective.from_counts(
        lattice, *build_problem(xp, lattice, sample_ridges(sizes.batch_rows), [0.3])
    )
    z = xp.asarray(np.random.default_rng(0).standard_normal(energy.scale.shape))
    hessian = energy.compute_curvature(energy.evaluate(z))
    seconds, _ = measure_seconds(lambda: hessian.matvec(z), sizes.repeat_count, sizes.call_count)
    yield f"Hessian product, {sizes.hessian_side}²", 1e3 * seconds, "ms", "≤", 0.15


def measure_fused_passes(xp, sizes):
    """Count each array that a pass must read or write once, however often it really does."""
    size = sizes.pass_side**2
    arrays = [xp.asarray(part) for part in np.random.default_rng(0).random((3, size))]
    copy, _ = measure_seconds(arrays[0].copy, sizes.repeat_count, sizes.call_count)
    yield "Copy", 2 * 8 * size / copy / 1e12, "TB/s", "", None
    passes = {
        "softmax": (2, lambda a, b, c: softmax(a, 1)),
        "Hessian weighting": (4, lambda a, b, c: apply_softmax_hessian(a, b, c, 1)),
        "dot": (2, lambda a, b, c: dot(a, b, 1)),
        "multiply and add": (4, multiply_add),
    }
    for name, (array_count, function) in passes.items():
        for length in (sizes.batch_side, sizes.pass_side, size):
            rows = [array.reshape(-1, length) for array in arrays]
            seconds, _ = measure_seconds(
                partial(function, *rows), sizes.repeat_count, sizes.call_count
            )
            label = f"{name}, {size // length:,} × {length:,}"
            yield label, array_count / 2 * copy / seconds, "of the copy's bandwidth", "≥", 0.5


def measure_batch(xp, sizes):
    """One core is timed on a sample of the members, alone and in batches, and keeps its best."""
    lattice, table = build_square_lattice(sizes.batch_side), sample_ridges(sizes.batch_rows)
    lengths = np.geomspace(0.15, 0.6, sizes.member_count)
    sample = slice(None, None, math.ceil(sizes.member_count / 40))

    def solve_energies(xp, lengths, batch_size):
        counts, variances = build_problem(xp, lattice, table, lengths)
        parts = [slice(start, start + batch_size) for start in range(0, len(lengths), batch_size)]
        solutions = [solve(lattice, counts[p], variances[p], Method()).solution for p in parts]
        assert all(status is SolverStatus.CONVERGED for s in solutions for status in s.status)
        return np.concatenate([to_host(solution.iterate.energy) for solution in solutions])

    def measure_fit_seconds(device, lengths):
        data = DatasetCache(lambda: [table])
        jobs = [
            (data, parse_settings(build_settings(sizes.batch_side, n))) for n in lengths.tolist()
        ]
        return measure_seconds(partial(fit_many, jobs, device), sizes.repeat_count)[0] / len(jobs)

    with threadpool_limits(1):
        runs = [
            measure_seconds(partial(solve_energies, np, lengths[sample], n), sizes.repeat_count)
            for n in (1, 10)
        ]
        cpu_fit_seconds = measure_fit_seconds("cpu", lengths[sample])
    on_cpu = min(seconds / len(result) for seconds, result in runs)
    seconds, result = measure_seconds(
        partial(solve_energies, xp, lengths, sizes.member_count), sizes.repeat_count
    )
    label = f"{sizes.member_count:,} fits at {sizes.batch_side}²"
    yield (
        f"{label}, solved as a batch",
        on_cpu * sizes.member_count / seconds,
        "× one core",
        "≥",
        100,
    )
    fit_speedup = cpu_fit_seconds / measure_fit_seconds("gpu", lengths)
    yield f"{label}, from rows to a `Density` each", fit_speedup, "× one core", "", None
    yield compare_energies(label, result[sample], runs[0][1])


def measure_large_fit(xp, sizes):
    table, side = sample_ridges(sizes.large_rows), sizes.large_side
    label = f"{side}² with {sizes.large_rows:,} rows"
    for boundary, target in (("free", None), ("reflect", 1)):
        fit = partial(ff.fit, table, **build_settings(side, 0.3, boundary))
        seconds, on_gpu = measure_seconds(partial(fit, device="gpu"), sizes.repeat_count)
        assert on_gpu.converged
        yield f"`ff.fit`, {label}, {boundary} edges", seconds, "s", "≤", target
    yield compare_energies(label, on_gpu.energy, fit(device="cpu").energy)


def main(sizes):
    xp, status = get_device_namespace(resolve_device("gpu")), 0
    print("| measure | result | target | met |\n| --- | --- | --- | --- |")
    for benchmark in (
        measure_hessian_product,
        measure_fused_passes,
        measure_batch,
        measure_large_fit,
    ):
        for name, value, unit, relation, target in benchmark(xp, sizes):
            verdict = " | "
            if target is not None:
                is_met = value <= target if relation == "≤" else value >= target
                verdict = f"{relation} {target:g} | {'yes' if is_met else 'NO'}"
                status |= unit == "nats" and not is_met
            print(f"| {name} | {value:.3g} {unit} | {verdict} |", flush=True)
    return int(status)


if __name__ == "__main__":
    try:
        cupy = get_device_namespace(resolve_device("gpu"))
    except DeviceError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    model = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{model}, CuPy {cupy.__version__}\n")
    sys.exit(main(Sizes()))

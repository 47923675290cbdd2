"""Time whole sweeps of the workloads in sweep_workloads.py, through `fieldfit run`.

    python benchmarks/sweeps.py rate --devices gpu cpu --scale 10    # the table of `make gpu`
    python benchmarks/sweeps.py cost --baseline OTHER_CHECKOUT

`rate` gives the runs a second on all cores or all GPUs, start-up included, and the peak memory. A
sweep is interrupted at `--timeout`, and its rate then comes from the runs that it has stored.
`cost` gives the CPU time of each further run on one core: the difference between a small sweep and
a larger one, over the difference in their runs.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
from sweep_workloads import WORKLOADS, write_workload

CHECKOUT = Path(__file__).resolve().parents[1]
FIELDFIT = [sys.executable, "-c", "from fieldfit.cli import main; main()"]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
COST_SCALES = {  # of the small and the larger sweep, which differ by some seconds of work
    "marginals": (0.02, 0.14),
    "datasets": (0.01, 0.05),
    "settings": (0.1, 0.2),
    "folds": (2 / 16, 4 / 16),
    "images": (2 / 16, 3 / 16),
    "draws": (2 / 48, 10 / 48),
}
POLL_SECONDS = 0.1


class Measurement(NamedTuple):
    run_count: int  # that are stored
    seconds: float
    cpu_seconds: float  # of the driver and its workers, each at its last poll
    peak_bytes: int  # of the largest process
    is_interrupted: bool


def measure_sweep(
    workflow: Path, device: str, timeout: float, worker_count: int | None, checkout: Path = CHECKOUT
) -> Measurement:
    """Run `workflow` with the code in `checkout`, on local workers, into a temporary store."""
    cluster, store, log = (workflow.with_name(name) for name in ("cluster.yaml", "out.zarr", "log"))
    cluster.write_text(json.dumps({"kind": "local", "device": device, "workers": worker_count}))
    paths = [checkout / "pipeline", checkout / "kernels", os.environ.get("PYTHONPATH", "")]
    environment = os.environ | ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    command = [*FIELDFIT, "run", workflow, "--cluster", cluster, "-o", store]
    started_at, cpu_seconds, peak_bytes = time.perf_counter(), dict[int, float](), 0
    with log.open("w") as file:
        driver = psutil.Popen(command, env=environment, stdout=file, stderr=file)
    while (seconds := time.perf_counter() - started_at) < timeout and driver.poll() is None:
        with suppress(psutil.Error):
            for process in (driver, *driver.children()):
                cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
                peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(POLL_SECONDS)
    if is_interrupted := driver.poll() is None:
        driver.send_signal(signal.SIGINT)
    driver.wait()
    status = subprocess.run(
        [*FIELDFIT, "status", store, "--json"], env=environment, capture_output=True
    )
    counts = json.loads(status.stdout or "{}")
    if counts.get("failed") or (not is_interrupted and counts.get("pending", 1)):
        raise RuntimeError(f"{workflow.stem} failed on the {device}:\n{log.read_text()[-3000:]}")
    shutil.rmtree(store, ignore_errors=True)
    run_count = counts.get("done", 0) + counts.get("unconverged", 0)
    return Measurement(run_count, seconds, sum(cpu_seconds.values()), peak_bytes, is_interrupted)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row("---", *["---:"] * (len(titles) - 1))


def print_rates(options: argparse.Namespace, directory: Path) -> None:
    print_header("workload", "device", "runs", "seconds", "runs a second", "peak MB")
    for name in options.workloads:
        workflow = write_workload(name, directory, options.scale, options.seed, options.unequal)
        for device in options.devices:
            result = measure_sweep(workflow, device, options.timeout, options.workers)
            runs = f"{result.run_count:,}{' (interrupted)' if result.is_interrupted else ''}"
            rate, megabytes = result.run_count / result.seconds, result.peak_bytes / 1e6
            print_row(
                name, device, runs, f"{result.seconds:.1f}", f"{rate:.4g}", f"{megabytes:.0f}"
            )


def print_costs(options: argparse.Namespace, directory: Path) -> None:
    checkouts = [CHECKOUT, *filter(None, [options.baseline])]
    print_header("workload", "ms a run", *(["baseline", "ratio"] if options.baseline else []))
    for name in options.workloads:
        results = {checkout: list[Measurement]() for checkout in checkouts}
        for scale in COST_SCALES[name]:
            scale *= options.scale
            workflow = write_workload(name, directory, scale, options.seed, options.unequal)
            for checkout in checkouts:
                results[checkout].append(measure_sweep(workflow, "cpu", float("inf"), 1, checkout))
        costs = [
            1e3 * (large.cpu_seconds - small.cpu_seconds) / (large.run_count - small.run_count)
            for small, large in results.values()
        ]
        print_row(name, *(f"{value:.3g}" for value in costs + [c / costs[0] for c in costs[1:]]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=["rate", "cost"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--unequal", action="store_true", help="give groups very unequal sizes")
    parser.add_argument("--devices", nargs="+", choices=["cpu", "gpu", "auto"], default=["cpu"])
    parser.add_argument(
        "--timeout", type=float, default=40, help="seconds for each sweep of `rate`"
    )
    parser.add_argument("--workers", type=int, help="for `rate`, instead of the default number")
    parser.add_argument("--baseline", type=Path, help="another checkout, for `cost`")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        (print_rates if options.table == "rate" else print_costs)(options, Path(directory))


if __name__ == "__main__":
    main()

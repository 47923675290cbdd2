"""Measure the time and the peak memory of a sweep with very many runs, and one with very many rows.

    python benchmarks/sweep_memory.py

Both use two workers. The rows need 1 GB of disk.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sweeps import measure_sweep, print_header, print_row

ROWS_PER_WRITE = 10**6
PRIOR_SWEEP = {
    "y": "y",
    "bounds": {"y": [-5, 5]},
    "frame": "box",
    "grid": 32,
    "prior": {"smoothness": 2.5},
    "sweep": {"prior.length": {"log": [0.05, 1.6, 40]}, "prior.amplitude": {"log": [1, 10, 25]}},
}


def write_rows(path: Path, row_count: int, seed: int) -> None:
    """Write two branches of y that diverge as x grows."""
    rng = np.random.default_rng(seed)
    with pq.ParquetWriter(path, pa.schema(dict.fromkeys("xy", pa.float64()))) as file:
        for start in range(0, row_count, ROWS_PER_WRITE):
            x = rng.uniform(size=min(ROWS_PER_WRITE, row_count - start))
            y = rng.choice([-2, 2], len(x)) * x + rng.normal(0, 0.5, len(x))
            file.write_table(pa.table({"x": x, "y": y}))


def print_sweep(title: str, file_count: int, row_count: int, keys: dict) -> None:
    with TemporaryDirectory() as directory:
        for seed in range(file_count):
            write_rows(Path(directory, f"{seed}.parquet"), row_count, seed)
        workflow = Path(directory, "workflow.yaml")
        workflow.write_text(json.dumps({"data": "*.parquet", **keys}))
        result = measure_sweep(workflow, "cpu", float("inf"), worker_count=2)
    seconds = (f"{value:.1f}" for value in (result.seconds, result.cpu_seconds))
    print_row(title, f"{result.run_count:,}", *seconds, f"{result.peak_bytes / 1e6:.0f}")


if __name__ == "__main__":
    print_header("sweep", "runs", "seconds", "CPU seconds", "peak MB")
    print_sweep("100 files with 1,000 priors on 32 cells", 100, 2000, PRIOR_SWEEP)
    print_sweep("50 million rows with default settings", 1, 50 * 10**6, {"x": "x", "y": "y"})

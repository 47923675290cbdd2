"""Time the table readers and the commands that read a store, and print Markdown tables."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import fieldfit as ff
from fieldfit.distributions.batch import tabulate_many
from fieldfit.store.maintenance import open_writer
from fieldfit.store.records import RunRecord
from fieldfit.store.run_arrays import TabulatedRun
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.schema import StoreSchema
from fieldfit.tables import read_columns

FIELDFIT = Path(sys.executable).with_name("fieldfit")
RNG = np.random.default_rng(0)


def write_synthetic_store(
    path: Path, datasets: int, sweep: dict, density: ff.Density, kept: bool
) -> None:
    """Write a store with random scores. Fitting this many runs is another benchmark's job."""
    schema = StoreSchema.create([f"station-{n}" for n in range(datasets)], sweep, has_draws=False)
    schema.add_view(density.x, density.y, axes := density.result.build_grid())
    writer = open_writer(
        path, ScalarTable(schema), {"workflow": {"sweep": sweep}, "fingerprints": {}}
    )
    records = []
    scalars, tables = (
        RunRecord.from_fit(density.result).scalars,
        {"density": tabulate_many([density.distribution], axes)[0]},
    )
    for index in np.ndindex(schema.shape):
        folds = np.c_[RNG.normal(-1.4, 0.01, 5), np.full(5, 60)]
        own = {"cv_log_likelihood": folds[:, 0].mean(), "fold_scores": json.dumps(folds.tolist())}
        records.append((index, RunRecord(scalars | own | {"comparison": "all"})))
    runs = [TabulatedRun(index, density.result, tables) for index, _ in records if kept]
    for (_, record), arrays in zip(records, writer.arrays.write_batch(runs), strict=False):
        record.arrays = arrays
    writer.record_batch(records)
    writer.flush()


def write_rows(path: Path, rows: int) -> None:
    x = RNG.uniform(0, 10, rows)
    table = {"id": np.arange(rows), "x": x, "y": RNG.normal(np.sin(x), 0.2 + x / 20)}
    pd.DataFrame(table).round(5).to_csv(path, index=False)


def time_command(command: list, repeats: int) -> tuple[float, float]:
    """Return the least wall time and the least CPU time."""
    times = []
    for _ in range(repeats):
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        wall, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        times.append((wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime))
    return tuple(np.min(times, axis=0))


def print_table_timings(row_count: int = 1_000_000) -> None:
    """Print the least CPU time to read two numeric columns from each format."""
    frame = pd.DataFrame(RNG.normal(size=(row_count, 3)).round(5), columns=["x", "y", "z"])
    writers = {
        "rows.csv": frame.to_csv,
        "rows.csv.gz": frame.to_csv,
        "rows.txt": partial(np.savetxt, X=frame, fmt="%10.5f", header="x y z"),
        "rows.jsonl": partial(frame.to_json, orient="records", lines=True),
        "rows.parquet": frame.to_parquet,
        "rows.feather": frame.to_feather,
        "rows.nc": frame.to_xarray().to_netcdf,
    }
    print(f"| file of {row_count:,} rows | CPU seconds |\n| --- | --- |")
    for name, write in writers.items():
        write(name)
        read = partial(read_columns, name, ["x", "y"])
        cpu = min(timeit.repeat(read, timer=time.process_time, number=1, repeat=3))
        print(f"| `{name}` | {cpu:.3f} |", flush=True)
    print()


def main() -> None:
    print_table_timings()
    write_rows(Path("small.csv"), 300)
    write_rows(Path("large.csv"), 1_000_000)
    density = ff.fit("small.csv", x="x", y="y")
    ff.save(density, "one.zarr")
    values = np.geomspace(0.1, 10, 10).tolist()
    sweep = {"prior.length": values, "prior.amplitude": values}
    write_synthetic_store(Path("runs.zarr"), 1000, sweep, density, kept=False)
    write_synthetic_store(
        Path("datasets.zarr"), 1000, {"prior.length": [0.1, 0.2]}, density, kept=True
    )
    opening = "import fieldfit as ff; ff.open('runs.zarr').dataset"
    cases = [
        ("`fieldfit --help`", "--help", 0.3),
        ("`fit`, 300 rows, one y", "fit small.csv -y y", 2.5),
        ("`fit`, 300 rows, y given x", "fit small.csv -y y -x x", 2.5),
        ("`status`, 100,000 runs", "status runs.zarr", 2),
        ("`best`, 100,000 runs", "best runs.zarr", 2),
        ("`best --json`, 100,000 runs", "best runs.zarr --json", 2),
        ("`ff.open(...).dataset`, 100,000 runs", [sys.executable, "-c", opening], None),
        ("`score`, 1,000,000 rows", "score one.zarr large.csv -o scored.csv", 5),
        ("`plot`, one run", "plot one.zarr", None),
        ("`report`, one run", "report one.zarr", None),
        ("`report`, 1,000 datasets", "report datasets.zarr", None),
    ]
    print("| command | seconds | CPU seconds | target |\n| --- | --- | --- | --- |")
    for title, command, target in cases:
        arguments = [FIELDFIT, *command.split()] if isinstance(command, str) else command
        wall, cpu = time_command(arguments, 4 if target else 1)
        print(f"| {title} | {wall:.2f} | {cpu:.2f} | {target or ''} |", flush=True)
    size = Path("datasets-report.html").stat().st_size
    print(f"\nThe report on 1,000 datasets takes {size / 1e6:.1f} MB.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or compiling the libraries is timed
        main()

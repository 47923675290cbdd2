"""Time every feature on one core, at one size and at ten times that size.

    python benchmarks/features.py [WORD]...

Each WORD selects the features whose names contain it.
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import cache, partial
from io import BytesIO
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import fieldfit as ff
from fieldfit.tables import read_columns

FIELDFIT = Path(sys.executable).with_name("fieldfit")
DIRECTORY = tempfile.TemporaryDirectory()
UNUSED_PATHS = (Path(DIRECTORY.name) / str(number) for number in count())
COLUMNS_BY_NDIM = {
    1: {"y": ["c"], "x": []},
    2: {"y": ["c"], "x": ["a"]},
    3: {"y": ["c"], "x": ["a", "b"]},
    4: {"y": ["c", "d"], "x": ["a", "b"]},
}
FIT_VARIANTS = {
    "1-D": COLUMNS_BY_NDIM[1],
    "2-D": COLUMNS_BY_NDIM[2],
    "3-D": COLUMNS_BY_NDIM[3],
    "4-D": COLUMNS_BY_NDIM[4],
    "log_weights": {"y": "c", "x": "a", "log_weights": "d"},
    "discrete": {"y": "count", "x": "a"},
    "censored": {"y": "c", "x": "a", "censored": "is_censored"},
    "error": {"y": "c", "x": "a", "error": {"c": 0.1}},
    "where and derive": {"y": "e", "x": "a", "derive": {"e": "c + b"}, "where": "d > -1"},
    "four predictors": {"y": "c", "x": ["a", "b", "count", "category"]},
}
PRIOR = {"length": 0.3, "amplitude": 2, "smoothness": 2.5}
MAX_REPEAT_COUNT, MAX_SECONDS = 3, 1.5
"""A job is repeated until either limit is reached."""


class Feature(NamedTuple):
    name: str
    unit: str
    size: int
    prepare: Callable  # from a size to the function that is timed


@cache
def generate_table(row_count):
    rng = np.random.default_rng(row_count)
    a, b = rng.gamma(4, 1, row_count), rng.uniform(-1, 1, row_count)
    c = np.sqrt(a) + b**2 + rng.gumbel(0, 0.2, row_count) - 1.2 * (rng.random(row_count) < 0.3)
    return {
        "a": a,
        "b": b,
        "c": c,
        "d": c * b + rng.logistic(0, 0.3, row_count),
        "count": rng.poisson(a / 3),
        "is_censored": rng.random(row_count) < 0.2,
        "category": rng.choice(list("pqrst"), row_count),
    }


@cache
def write_table(row_count, file_format="csv"):
    path = next(UNUSED_PATHS).with_suffix(f".{file_format}")
    frame = pd.DataFrame(generate_table(row_count))[list("abcd")]
    getattr(frame, f"to_{file_format}")(path, index=False)
    return path


def build_fixed_settings(ndim, cell_count):
    grid = round(cell_count ** (1 / ndim))
    return COLUMNS_BY_NDIM[ndim] | {"prior": PRIOR, "frame": "box", "grid": grid}


def prepare_fit(row_count, **settings):
    return partial(ff.fit, generate_table(row_count), device="cpu", **settings)


@cache
def fit_density(row_count=3000):
    return prepare_fit(row_count, **COLUMNS_BY_NDIM[2])()


def prepare_evidence(ndim, cell_count):
    fit = prepare_fit(30_000, **build_fixed_settings(ndim, cell_count))
    return lambda: fit().log_evidence


def prepare_query(name, *arguments):
    return lambda size: partial(getattr(fit_density(), name), *arguments, generate_table(size))


def build_workflow(run_count):
    sweep = {"prior.length": {"log": [0.1, 1, run_count]}}
    return build_fixed_settings(2, 2000) | {"data": str(write_table(3000)), "sweep": sweep}


def run_sweep(run_count):
    workflow, output = build_workflow(run_count), next(UNUSED_PATHS)
    return ff.run(workflow, output=output, progress=False, cluster={"workers": 1}).path


get_store = cache(run_sweep)


def prepare_command(*arguments):
    command = [FIELDFIT, *map(str, arguments)]
    return partial(subprocess.run, command, check=True, capture_output=True)


def prepare_run_command(run_count):
    path = next(UNUSED_PATHS).with_suffix(".yaml")
    path.write_text(json.dumps(build_workflow(run_count)))
    return prepare_command("run", path, "-o", next(UNUSED_PATHS), "--overwrite")


def prepare_file_command(name, options, row_count):
    return prepare_command(name, get_store(30), write_table(row_count), *options)


def prepare_store_command(name, suffix, run_count):
    options = ["-o", next(UNUSED_PATHS).with_suffix(suffix)] if suffix else []
    return prepare_command(name, get_store(run_count), *options)


def iter_python_features():
    for name in ("csv", "parquet"):
        yield Feature(
            f"read {name}",
            "rows",
            110_000,
            lambda size, name=name: partial(read_columns, write_table(size, name), ["a", "c"]),
        )
    for name, settings in FIT_VARIANTS.items():
        yield Feature(f"default fit, {name}", "rows", 1100, partial(prepare_fit, **settings))
    for name in ("1-D", "2-D"):
        prepare = partial(prepare_fit, **FIT_VARIANTS[name])
        yield Feature(f"default fit, {name}", "rows", 110_000, prepare)
    for ndim in COLUMNS_BY_NDIM:
        prepare = partial(prepare_evidence, ndim)
        yield Feature(f"given prior, with evidence, {ndim}-D", "cells", 3000, prepare)
    for name in ("logpdf", "cdf"):
        yield Feature(name, "points", 110_000, prepare_query(name))
    yield Feature("quantile", "points", 11_000, prepare_query("quantile", 0.9))
    for name in ("mean", "crps"):
        yield Feature(name, "points", 1100, prepare_query(name))
    yield Feature("sample", "draws", 110_000, lambda n: partial(fit_density().sample, n, {"a": 3}))
    yield Feature("posterior", "draws", 100, lambda n: partial(fit_density().posterior, n))
    yield Feature("plot", "rows", 3000, lambda n: lambda: fit_density(n).plot().savefig(BytesIO()))
    yield Feature("`ff.run`", "runs", 30, lambda n: partial(run_sweep, n))


def iter_command_features():
    yield Feature(
        "`fieldfit fit`",
        "rows",
        11_000,
        lambda size: prepare_command("fit", write_table(size), "-y", "c", "-x", "a"),
    )
    yield Feature("`fieldfit run`", "runs", 30, prepare_run_command)
    for name, options in (("score", []), ("predict", ["--quantile", "0.5"])):
        prepare = partial(prepare_file_command, name, options)
        yield Feature(f"`fieldfit {name}`", "rows", 30_000, prepare)
    for name, suffix in (("status", ""), ("best", ""), ("plot", ".png"), ("report", ".html")):
        prepare = partial(prepare_store_command, name, suffix)
        yield Feature(f"`fieldfit {name}`", "runs", 30, prepare)


def measure_seconds(job):
    """Return the shortest time of a call of `job`."""
    times = []
    while len(times) < MAX_REPEAT_COUNT and sum(times) < MAX_SECONDS:
        started_at = time.perf_counter()
        job()
        times.append(time.perf_counter() - started_at)
    return min(times)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| feature | size | seconds | at ten times the size |\n| --- | --- | ---: | ---: |")
    with threadpool_limits(1), DIRECTORY:
        for name, unit, size, prepare in (*iter_python_features(), *iter_command_features()):
            if any(word in name for word in sys.argv[1:] or [""]):
                small, large = (measure_seconds(prepare(n)) for n in (size, 10 * size))
                print(f"| {name} | {size:,} {unit} | {small:.2g} | {large:.2g} |", flush=True)

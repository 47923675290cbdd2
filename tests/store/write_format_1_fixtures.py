"""Write format_1.tar.xz: stores of format 1, and the answers that their own release gave.

This script needs the code of commit db140f9, the last that wrote format 1. It documents where
the archive came from; never regenerate the archive with later code. The archive holds

- `saved/CASE.zarr` and `saved/CASE.json`: one `ff.save` store for each case, and its answers;
- `sweeps/NAME/`: `workflow.yaml`, its data, `out.zarr`, and the answers in `answers.json`.
"""

import json
import tarfile
import tempfile
import warnings
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import fieldfit as ff

LEVELS = [0.05, 0.3, 0.5, 0.9]
POINT_COUNT = 24
SWEEPS = {
    "interrupted": {
        "data": "*.csv",
        "x": "a",
        "y": "b",
        "grid": {"a": 6, "b": 12},
        "prior": {"length": 0.4, "smoothness": 1.5},
        "sweep": {"prior.amplitude": [1, 2, 4]},
        "folds": 2,
        "draws": 200,
    },
    "grouped": {
        "data": "*.csv",
        "y": "b",
        "group_by": "site",
        "sweep": {"grid": [16, 32]},
        "keep": "best",
    },
}
INTERRUPT_AFTER_RUNS = 4


def create_cases():
    """Return `{name: (table, settings)}`."""
    rng, size = np.random.default_rng(1), 300
    a, b, noise, other_noise = *rng.uniform(size=(2, size)), *rng.normal(size=(2, size))
    gamma = rng.gamma(2, size=size)
    rain = np.where(rng.uniform(size=size) < 0.2 + 0.5 * a, 0, gamma)
    row, column = (grid.ravel() * 1.0 for grid in np.indices((10, 12)))
    photons = rng.poisson(20 * np.exp(-((row - 4) ** 2 + (column - 7) ** 2) / 18)) * 1.0
    photons[(row > 6) & (column < 4)] = np.nan
    day = np.datetime64("2020-01-01", "us") + (a * 700 * 86400e6).astype("m8[us]")
    clusters = np.where(b < 0.5, 0.01 * noise, 100 + 0.02 * noise)
    sloped = {"a": a, "v": 2 * a + 0.5 * noise}
    conditional = {"x": "a", "y": "v", "grid": {"a": 8, "v": 16}}
    one_y = {"y": "v", "grid": 32}
    given_prior = {"prior": ff.Matern(length=0.3, amplitude=1, smoothness=1.5)}
    return {
        "default": ({"v": np.where(b < 0.3, 4 + 0.5 * noise, noise)}, {"y": "v"}),
        "point_masses": ({"v": rain}, one_y | {"bounds": {"v": (0, None)}}),
        "point_masses_with_x": ({"a": a, "v": rain}, conditional | {"bounds": {"v": (0, None)}}),
        "mask": (
            {"row": row, "column": column, "n": photons},
            {
                "y": ["row", "column"],
                "counts": "n",
                "bounds": {"row": (-0.5, 9.5), "column": (-0.5, 11.5)},
                "grid": {"row": 10, "column": 12},
            },
        ),
        "rounding": ({"v": (10 + 3 * noise).round()}, {"y": "v"}),
        "uneven_rounding": (
            {"v": np.where(a < 0.5, (24 * a).round(), 3 * (8 * a).round())},
            {"y": "v", "grid": 64},
        ),
        "date_x": (
            {"day": day, "v": np.sin(6 * a) + 0.5 * noise},
            {"x": "day", "y": "v", "grid": 12},
        ),
        "date_y": ({"day": day}, {"y": "day", "grid": 32}),
        "periodic": (
            {"a": 24 * a, "v": (360 * a + 40 * noise) % 360},
            conditional | {"periodic": {"a": (0, 24), "v": (0, 360)}},
        ),
        "location_scale_frame": (
            {"a": a**2, "v": 10 * np.sin(4 * a) + (0.2 + a) * noise},
            conditional | {"frame": "adaptive"},
        ),
        "logarithmic_frame": ({"v": np.exp(1.5 * noise)}, one_y | {"frame": "adaptive"}),
        "cluster_frame": ({"v": clusters}, {"y": "v", "grid": 64, "frame": "adaptive"}),
        "two_x": (
            {"a": a, "b": b, "v": 3 * a - 2 * b + 0.4 * noise},
            {"x": ["a", "b"], "y": "v", "grid": {"a": 4, "b": 5, "v": 10}},
        ),
        "two_y": ({"u": noise, "v": noise**2 + other_noise}, {"y": ["u", "v"], "grid": 12}),
        "x_and_two_y": (
            {"a": a, "u": a + noise, "v": other_noise - a},
            {"x": "a", "y": ["u", "v"], "grid": {"a": 4, "u": 6, "v": 7}},
        ),
        "sqrt_parametrization": (sloped, conditional | given_prior | {"parametrization": "sqrt"}),
        "log_parametrization": (
            {"v": noise},
            one_y
            | given_prior
            | {"parametrization": "log", "constraint": "multiplier", "boundary": "zero"},
        ),
        "weights": (sloped | {"w": gamma}, conditional | {"weights": "w", "correlation_time": 2}),
        "laplacian_prior": (
            sloped,
            conditional
            | {"prior": ff.Laplacian([0.1, 0.05, 0.001], axis_weights={"a": 2})}
            | {"boundary": "reflect"},
        ),
        "unconverged": ({"v": gamma}, one_y | {"solver": "gradient", "max_steps": 2}),
    }


def to_json(value):
    """Convert an array to a list. Dates become ISO 8601 text."""
    array = np.asarray(value)
    return (array.astype(str) if array.dtype.kind == "M" else array).tolist()


def compute_answers(density, table):
    """Query `density` at the first rows of `table`, and at points beyond all rows."""
    x, y = (list(np.atleast_1d(density.settings[key] or [])) for key in ("x", "y"))
    points = {}
    for name in x + y:
        values = np.asarray(table[name])
        low, high = values.min(), values.max()
        points[name] = np.append(values[:POINT_COUNT], [low - (high - low), high + (high - low)])
    given = {name: points[name][:4] for name in x} or None
    answers = {
        "x": x,
        "y": y,
        "points": points,
        "logpdf": density.logpdf(points),
        "mean": density.mean(given),
        "field": density.field.values,
        "multiplier": density.multiplier.values,
        "history_energy": density.history["energy"].values,
        "chosen": density.chosen,
        "settings": density.settings,
    }
    for name in ("energy", "log_evidence", "converged", "steps", "rows", "effective_rows"):
        answers[name] = getattr(density, name)
    if len(y) == 1:
        answers |= {"cdf": density.cdf(points), "quantile": density.quantile(LEVELS, given)}
        answers["atom_values"], answers["atom_masses"] = density.atoms(given)
    if density.settings["parametrization"] == "softmax":
        posterior = density.posterior(draws=1000, seed=0)
        answers["predictive_logpdf"] = posterior.logpdf(points)
        answers["band"] = np.array(posterior.band(points))
    return answers


def write_saved_stores(directory):
    directory.mkdir()
    for name, (table, settings) in create_cases().items():
        density = ff.fit(table, device="cpu", **settings)
        ff.save(density, directory / f"{name}.zarr")
        answers = compute_answers(ff.open(directory / f"{name}.zarr").density(), table)
        (directory / f"{name}.json").write_text(json.dumps(answers, default=to_json))


def run_until_interrupted():
    """Stop as Ctrl-C does, when some runs have their arrays but are not recorded yet."""
    from fieldfit.store.write import Writer

    record, recorded = Writer.record, []

    def record_or_interrupt(writer, index, values):
        if len(recorded) == INTERRUPT_AFTER_RUNS:
            writer.flush()
            raise KeyboardInterrupt
        recorded.append(record(writer, index, values))

    with patch.object(Writer, "record", record_or_interrupt), suppress(KeyboardInterrupt):
        ff.run("workflow.yaml", progress=False)


def write_sweep(name, workflow):
    """Write a sweep's data, workflow, store and answers into the working directory."""
    rng, tables = np.random.default_rng(2), {}
    for stem in ("north", "south") if name == "interrupted" else ("sites",):
        a = rng.uniform(size=120)
        columns = {"a": a, "b": 2 * a + rng.normal(size=120), "site": ["p", "q", "r"] * 40}
        tables[stem] = pd.DataFrame(columns).round(6)
        tables[stem].to_csv(f"{stem}.csv", index=False)
    Path("workflow.yaml").write_text(json.dumps(workflow | {"output": "out.zarr"}, indent=1))
    if name == "interrupted":
        run_until_interrupted()
    else:
        ff.run("workflow.yaml", progress=False)
    results, (setting,) = ff.open("out.zarr"), workflow["sweep"]
    runs, densities = results.table(), []
    for run in runs[runs["kept"]].to_dict("records"):
        selection = {setting.replace(".", "_"): run[setting.replace(".", "_")]}
        density = results.density(run["dataset"], **selection)
        answers = compute_answers(density, next(iter(tables.values())))
        densities.append({"dataset": run["dataset"], "selection": selection, "answers": answers})
    answers = {"table": runs.to_dict("list"), "densities": densities}
    Path("answers.json").write_text(json.dumps(answers, default=to_json))


def reset_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    from fieldfit.store.layout import FORMAT_VERSION

    assert FORMAT_VERSION == 1, "check out commit db140f9"
    warnings.simplefilter("ignore", ff.ConvergenceWarning)
    with tempfile.TemporaryDirectory() as root:
        write_saved_stores(Path(root, "saved"))
        for name, workflow in SWEEPS.items():
            Path(root, "sweeps", name).mkdir(parents=True)
            with chdir(Path(root, "sweeps", name)):
                write_sweep(name, workflow)
        with tarfile.open(Path(__file__).with_name("format_1.tar.xz"), "w:xz") as archive:
            for name in ("saved", "sweeps"):
                archive.add(Path(root, name), name, filter=reset_owner)

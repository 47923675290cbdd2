"""Draw learning_matrices.png and parametrizations.png, from the workflows of those names."""

import tempfile
import time
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm

import fieldfit as ff

FIGURE_DIRECTORY = Path(__file__).parent
WORKFLOWS = FIGURE_DIRECTORY.parents[1] / "workflows"
SOLVERS = ["newton", "lbfgs", "prior", "gradient"]
PARAMETRIZATIONS = ["softmax", "log", "sqrt", "direct"]


def run_workflow(name, directory):
    return ff.run(WORKFLOWS / f"{name}.yaml", output=Path(directory) / f"{name}.zarr")


def measure_fit(table, settings):
    """Return the minimum CPU time of three fits, and the fit."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        density = ff.fit(table, device="cpu", **settings)
        seconds.append(time.process_time() - start)
    return min(seconds), density


def draw_solvers(results, table):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    settings = results.density(solver="newton").settings
    min_energy = ff.fit(table, **settings | {"tolerance": 1e-10}).energy
    for solver in SOLVERS:
        density = results.density(solver=solver)
        excess = density.history.energy.values - min_energy
        limits = np.unique(np.geomspace(1, density.steps, 14).round().astype(int))
        seconds = [measure_fit(table, density.settings | {"max_steps": n})[0] for n in limits]
        axes[0].loglog(np.arange(1, len(excess)), excess[1:], label=solver)
        axes[1].loglog(np.multiply(seconds, 1e3), excess[limits], ".-")
    axes[0].set(xlabel="steps", ylabel="energy above the minimum (nats)")
    axes[1].set(xlabel="time of a fit stopped there (ms)")
    figure.legend(frameon=False, loc="outside right upper")
    figure.savefig(FIGURE_DIRECTORY / "learning_matrices.png", dpi=130)


def draw_parametrizations(results):
    figure, axes = plt.subplots(1, 5, figsize=(12, 3), sharey=True, layout="constrained")
    runs, colours = results.table(), LogNorm(1e-6, 0.2)
    for ax, name in zip(axes, PARAMETRIZATIONS, strict=False):
        candidates = runs[runs["parametrization"] == name]
        best = candidates.loc[candidates["cv_log_likelihood"].idxmax()]
        density = results.density(parametrization=name, prior_amplitude=best["prior_amplitude"])
        values = density.to_xarray()["density"]
        directions, speeds = (values[dimension] for dimension in values.dims)
        mesh = ax.pcolormesh(directions, speeds, values.T.where(values.T > 1e-6), norm=colours)
        ax.set(title=f"{name}, amplitude {best['prior_amplitude']:g}", xlabel="wind direction (°)")
        axes[-1].semilogx(values.sel({directions.name: 100}, method="nearest"), speeds, label=name)
    axes[0].set(ylabel="wind speed (mph)")
    axes[-1].set(title="at 100°", xlabel="density (per mph)", xlim=(colours.vmin, colours.vmax))
    axes[-1].legend(frameon=False)
    figure.colorbar(mesh, ax=axes[-1])
    figure.savefig(FIGURE_DIRECTORY / "parametrizations.png", dpi=130)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ff.ConvergenceWarning)
    weather = pd.read_csv(WORKFLOWS / "data/nyc_weather_2013.csv", parse_dates=["time"])
    with tempfile.TemporaryDirectory() as directory:
        draw_solvers(
            run_workflow("learning_matrices", directory), weather.dropna(subset="temperature_f")
        )
        draw_parametrizations(run_workflow("parametrizations", directory))

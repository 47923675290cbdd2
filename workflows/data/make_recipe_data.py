"""Write the simulated files of docs/recipes.md into the current directory."""

import numpy as np
import pandas as pd

rng = np.random.default_rng(0)
THERMAL_ENERGY = 2.494  # kJ/mol at 300 K
PERIOD = (("min", "-pi"), ("max", "pi"))
GUMBEL_PARAMETERS = {"coast": (60, 18), "hills": (80, 14), "plain": (40, 9)}  # location and scale


def compute_free_energy(phi, psi):
    """Return kJ/mol. The barrier between the two wells along phi, at psi = 0, is 20."""
    return 10 * (1 - np.cos(2 * (phi - 1))) + 6 * (1 - np.cos(psi))


def write_colvar(row_count=8000):
    """Write a well-tempered metadynamics run, whose bias cancels nine tenths of the free energy."""
    phi, psi = rng.uniform(-np.pi, np.pi, (2, 4 * row_count))
    energy = compute_free_energy(phi, psi)
    is_sampled = rng.random(len(energy)) < np.exp(-0.1 * energy / THERMAL_ENERGY)
    columns = [values[is_sampled][:row_count] for values in (phi, psi, -0.9 * energy)]
    limits = [f"SET {end}_{name} {value}" for name in ("phi", "psi") for end, value in PERIOD]
    header = "\n".join(["FIELDS time phi psi metad.rbias", *limits])
    table = np.column_stack([np.arange(row_count), *columns])
    np.savetxt("COLVAR", table, "%.6f", header=header, comments="#! ")


def write_annual_maxima(year_count=120):
    tables = [
        pd.DataFrame({"station": name, "rain_mm": rng.gumbel(*parameters, year_count).round(1)})
        for name, parameters in GUMBEL_PARAMETERS.items()
    ]
    pd.concat(tables).to_csv("annual_maxima.csv", index=False)


def write_events(row_count=20_000):
    """Write events generated evenly in ln E, with weights for E^-2.7 and a resonance at 90."""
    energy = np.exp(rng.uniform(np.log(10), np.log(1000), row_count))
    spectrum = energy**-2.7 * (1 + 3 * np.exp(-(((energy - 90) / 6) ** 2) / 2))
    weight = spectrum * energy * rng.gamma(8, size=row_count)
    pd.DataFrame({"energy_gev": energy, "weight": weight}).to_csv("events.csv", index=False)


def write_mosaic(side=48):
    """Write two equal sources, seen with vignetting and two dead columns."""
    row, column = np.indices((side, side)).reshape(2, -1)
    sky = 1 + sum(4 * np.exp(-((column - c) ** 2 + (row - 24) ** 2) / 32) for c in (12, 36))
    seconds = np.where(np.isin(column, [22, 23]), 0, 100 + 20 * column)
    table = {"row": row, "column": column, "seconds": seconds}
    pd.DataFrame(table | {"photons": rng.poisson(sky * seconds / 100)}).to_csv(
        "mosaic.csv", index=False
    )


write_colvar()
write_annual_maxima()
write_events()
write_mosaic()

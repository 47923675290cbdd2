"""Write photons.csv: a made-up X-ray image of a ring and a source, with a dead strip of pixels."""

from pathlib import Path

import numpy as np
import pandas as pd

SIDE = 48

row, column = np.indices((SIDE, SIDE))
radius, angle = np.hypot(column - 22, row - 24), np.arctan2(row - 24, column - 22)
ring = (2.5 + 1.5 * np.cos(angle - 2.3)) * np.exp(-(((radius - 13) / 2.5) ** 2) / 2)
source = 9 * np.exp(-((np.hypot(column - 40, row - 39) / 2) ** 2) / 2)
photons = pd.array(np.random.default_rng(0).poisson(0.1 + ring + source).ravel(), "Int64")
photons[np.isin(column, [26, 27, 28]).ravel()] = None

table = pd.DataFrame({"column": column.ravel(), "row": row.ravel(), "photons": photons})
table.to_csv(Path(__file__).with_name("photons.csv"), index=False)

"""The six workloads of the sweep benchmark: seeded data in a Parquet file, and a workflow.

| workload | runs at scale 1 |
| --- | --- |
| `marginals` | 5,000 automatic fits of p(y), of 500 rows each |
| `datasets` | 2,000 automatic fits of p(y|x), of 1,000 rows each |
| `settings` | 2,000 priors for p(y|x) on 128² cells and 20,000 rows, ranked by evidence |
| `folds` | 400 such priors, ranked by 5-fold cross-validation |
| `images` | 64 priors for a joint density on 1024² cells and a million rows |
| `draws` | 48 automatic fits of p(y|x), with 400 posterior draws each |
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CONDITIONAL = {"x": "x", "y": "y"}
MIN_GROUP_ROWS = 20
GROUP_SIZE_SIGMA = 1.3  # of ln(rows): the largest of 1,000 groups has 2,000 times the smallest's


@dataclass(frozen=True)
class GroupWorkload:
    """One automatic fit for each group of a file."""

    run_count: int
    rows_per_group: int
    keys: dict

    def create(self, scale: float, rng: np.random.Generator, is_unequal: bool) -> tuple[dict, dict]:
        """Return the columns and the workflow. Groups are skewed, and some are bimodal."""
        group_count = max(2, round(self.run_count * scale))
        sizes = np.full(group_count, self.rows_per_group)
        if is_unequal:
            factors = rng.lognormal(0, GROUP_SIZE_SIGMA, group_count)
            sizes = (sizes * factors / factors.mean()).astype(int).clip(MIN_GROUP_ROWS)
        group = np.arange(group_count).repeat(sizes)
        phase, slope, widening, bimodality = (rng.random(group_count)[group] for _ in range(4))
        x = rng.random(len(group))
        y = np.sin(6 * (x + phase)) + 2 * slope * x
        y += 3 * (rng.random(len(x)) < 0.4 * bimodality)
        y += (0.2 + 0.5 * widening * x) * rng.gamma(4, 0.5, len(x))
        return {"group": group, "x": x, "y": y}, self.keys | {"group_by": "group"}


@dataclass(frozen=True)
class PriorWorkload:
    """A grid of Matérn priors for one dataset in the unit square."""

    length_count: int  # along each of the two axes
    amplitude_count: int  # at scale 1
    row_count: int
    keys: dict = field(default_factory=dict)

    @property
    def run_count(self) -> int:
        return self.length_count**2 * self.amplitude_count

    def create(self, scale: float, rng: np.random.Generator, is_unequal: bool) -> tuple[dict, dict]:
        """Return the columns and the workflow. y lies along two ridges that cross."""
        x = rng.beta(2, 2, self.row_count)
        is_curved = rng.random(self.row_count) < 0.6
        mean = np.where(is_curved, 0.5 + 0.25 * np.cos(5 * x), 0.25 + 0.5 * x)
        y = np.clip(rng.normal(mean, 0.04 + 0.03 * x), 0, 1)
        lengths = {"log": [0.1, 0.8, self.length_count]}
        amplitudes = {"log": [1, 10, max(2, round(self.amplitude_count * scale))]}
        return {"x": x, "y": y}, self.keys | {
            "frame": "box",
            "bounds": {"x": [0, 1], "y": [0, 1]},
            "resolution": 0,
            "prior": {"kind": "matern", "smoothness": 2.5},
            "sweep": {
                "prior.length.x": lengths,
                "prior.length.y": lengths,
                "prior.amplitude": amplitudes,
            },
        }


WORKLOADS = {
    "marginals": GroupWorkload(5000, 500, {"y": "y"}),
    "datasets": GroupWorkload(2000, 1000, CONDITIONAL),
    "settings": PriorWorkload(10, 20, 20_000, CONDITIONAL | {"grid": 128}),
    "folds": PriorWorkload(5, 16, 20_000, CONDITIONAL | {"grid": 128, "folds": 5}),
    "images": PriorWorkload(2, 16, 1_000_000, {"y": ["x", "y"], "grid": 1024}),
    "draws": GroupWorkload(48, 1000, CONDITIONAL | {"draws": 400}),
}


def write_workload(
    name: str, directory: Path, scale: float = 1, seed: int = 0, is_unequal: bool = False
) -> Path:
    """Write the data and the workflow of `name` into `directory`, and return the workflow."""
    columns, keys = WORKLOADS[name].create(scale, np.random.default_rng(seed), is_unequal)
    pq.write_table(pa.table(columns), directory / f"{name}.parquet")
    workflow = directory / f"{name}.yaml"
    workflow.write_text(json.dumps({"data": f"{name}.parquet", **keys}))
    return workflow

"""Accuracy and CPU time of default fits beside other estimators, on one core.

    python benchmarks/accuracy [DIRECTORY]

Without a directory, only the synthetic problems run. The directory holds `index.json`, which gives
each case's `x`, `y` and `periodic`, and `CASE.csv` with a `fold` column. It may hold `peers.csv`
(case, peer, nll, cpu_s_per_fit) with the scores of tools that pip does not install, and
`deft_table.csv` (scipy_distribution, low, high, deft_alpha3_median_kl).
"""

import json
import re
import sys
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from peers import ESTIMATORS
from scipy import special, stats
from threadpoolctl import threadpool_limits
from truths import PROBLEMS

import fieldfit as ff

MIN_RELATIVE_DENSITY = 1e-12
"""Densities are floored at this over the volume of the y range, so a zero costs about 28 nats."""
TRIAL_COUNTS = {100: 10, 1000: 3, 10_000: 1}
"""By number of training rows."""
TEST_ROW_COUNT, LARGE_ROW_COUNT = 2000, 1_000_000
DEFT_ROW_COUNT, DEFT_CELL_COUNT, DEFT_TRIAL_COUNT = 100, 100, 100
"""The protocol of Chen, Tareen and Kinney (2018)."""
SUBCELL_COUNT = 200
"""The resolution, in each cell, of the CDF from which rows are sampled."""


class Score(NamedTuple):
    loss: float
    """The mean negative log density of the held-out rows."""
    seconds: float
    """CPU time for one fit and its predictions."""


def print_row(*cells, is_header=False):
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if is_header:
        print("| --- " * len(cells) + "|")


def score_estimators(splits, x_count, periodic):
    """Return the `Score` of each estimator that applies, over `splits` of (train, test) rows."""
    scores = {}
    for name, estimate in ESTIMATORS.items():
        start, log_densities = time.process_time(), []
        for train, test in splits:
            floor = np.log(MIN_RELATIVE_DENSITY / np.ptp(train[:, x_count:], axis=0).prod())
            if (predicted := estimate(train, test, x_count, periodic)) is not None:
                log_densities.extend(np.fmax(predicted, floor))
        if log_densities:
            seconds = (time.process_time() - start) / len(splits)
            scores[name] = Score(-np.mean(log_densities), seconds)
    return scores


def run_synthetic_problems():
    print("\nKL divergence from the truth, in nats\n")
    titles = "problem", "rows", "fieldfit", "best peer", "seconds", "peer's seconds"
    print_row(*titles, is_header=True)
    for name, (sample, x_count) in PROBLEMS.items():
        for row_count, trial_count in TRIAL_COUNTS.items():
            rng = np.random.default_rng(row_count)
            test, true_log_densities = sample(rng, TEST_ROW_COUNT)
            splits = [(sample(rng, row_count)[0], test) for _ in range(trial_count)]
            scores, entropy = score_estimators(splits, x_count, {}), -true_log_densities.mean()
            own = scores.pop("fieldfit")
            peer_name = min(scores, key=scores.get)
            peer = scores[peer_name]
            divergences = f"{own.loss - entropy:.4f}", f"{peer.loss - entropy:.4f} {peer_name}"
            times = f"{own.seconds:.2g}", f"{peer.seconds:.2g}"
            print_row(name, f"{row_count:,}", *divergences, *times)

        # At this size the peers take minutes, or do not apply.
        rng = np.random.default_rng(LARGE_ROW_COUNT)
        test, true_log_densities = sample(rng, LARGE_ROW_COUNT)
        train, start = sample(rng, LARGE_ROW_COUNT)[0], time.process_time()
        divergence = np.mean(true_log_densities - ESTIMATORS["fieldfit"](train, test, x_count, {}))
        seconds = time.process_time() - start
        print_row(name, f"{LARGE_ROW_COUNT:,}", f"{divergence:.5f}", "", f"{seconds:.2g}", "")


def run_recorded_cases(directory):
    print("\nHeld-out negative log likelihood, in nats a row\n")
    recorded = pd.DataFrame(columns=["case", "peer", "nll", "cpu_s_per_fit"])
    if (directory / "peers.csv").exists():
        recorded = pd.read_csv(directory / "peers.csv").dropna(subset="nll")
    titles = "case", "rows", "fieldfit", "best of this run", "best of all", "lead", "seconds"
    print_row(*titles, "mgcv's seconds", is_header=True)
    leads = []
    for name, case in json.loads((directory / "index.json").read_text()).items():
        table, columns = pd.read_csv(directory / f"{name}.csv"), case["x"] + case["y"]
        rows, folds = table[columns].to_numpy(float), table["fold"].to_numpy()
        splits = [(rows[folds != fold], rows[folds == fold]) for fold in np.unique(folds)]
        periodic = {columns.index(column): period for column, period in case["periodic"].items()}
        scores = score_estimators(splits, len(case["x"]), periodic)
        own = scores.pop("fieldfit")
        recorded_peers = recorded[recorded["case"] == name].set_index("peer")
        best_of_run = min((score.loss, peer) for peer, score in scores.items())
        best = min([best_of_run, *zip(recorded_peers["nll"], recorded_peers.index, strict=True)])
        leads.append(best[0] - own.loss)
        peers = (f"{loss:.3f} {peer}" for loss, peer in (best_of_run, best))
        times = f"{own.seconds:.2g}", f"{recorded_peers['cpu_s_per_fit'].get('mgcv', np.nan):.2g}"
        print_row(name, f"{len(rows):,}", f"{own.loss:.3f}", *peers, f"{leads[-1]:+.3f}", *times)
    print(
        f"\nLead over each case's best peer: mean {np.mean(leads):+.3f}, "
        f"median {np.median(leads):+.3f}, worst {min(leads):+.3f}"
    )


def evaluate_mixture(formula, y):
    """Evaluate a sum of SciPy's distributions, such as `2/3 norm(-2) + 1/3 beta(1.5 5)`."""
    density = np.zeros(len(y))
    terms = re.findall(r"(?:(\d+)/(\d+) )?(\w+)\((.*?)\)", formula)
    for numerator, denominator, name, arguments in terms:
        distribution = getattr(stats, name)(*map(float, arguments.split()))
        density += float(numerator or 1) / float(denominator or 1) * distribution.pdf(y)
    return density


def compare_with_deft(path):
    print("\nMedian KL divergence on 100 cells from 100 rows, over that of DEFT\n")
    print_row("density", "ratio", is_header=True)
    rng, ratios = np.random.default_rng(0), []
    for case in pd.read_csv(path).itertuples():
        edges = np.linspace(case.low, case.high, DEFT_CELL_COUNT * SUBCELL_COUNT + 1)
        masses = evaluate_mixture(case.scipy_distribution, (edges[1:] + edges[:-1]) / 2)
        cumulative = np.append(0, masses.cumsum())
        centres = edges[SUBCELL_COUNT // 2 :: SUBCELL_COUNT]
        truth = evaluate_mixture(case.scipy_distribution, centres)
        divergences = []
        for _ in range(DEFT_TRIAL_COUNT):
            rows = np.interp(rng.random(DEFT_ROW_COUNT) * cumulative[-1], cumulative, edges)
            fitted = ff.fit(rows, bounds={"y": (case.low, case.high)}, device="cpu").pdf(centres)
            divergences.append(special.rel_entr(truth / truth.sum(), fitted / fitted.sum()).sum())
        ratios.append(np.median(divergences) / case.deft_alpha3_median_kl)
        print_row(case.scipy_distribution, f"{ratios[-1]:.2f}")
    print(f"\nGeometric mean: {stats.gmean(ratios):.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with threadpool_limits(1):
        warm_up_rows = np.random.default_rng(0).normal(size=(200, 2))
        score_estimators([(warm_up_rows, warm_up_rows)], 1, {})  # Keeps imports out of the times.
        for directory in map(Path, sys.argv[1:]):
            run_recorded_cases(directory)
            if (directory / "deft_table.csv").exists():
                compare_with_deft(directory / "deft_table.csv")
        run_synthetic_problems()

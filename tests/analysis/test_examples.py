import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import fieldfit as ff

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_page(tmp_path, monkeypatch, command):
    """Return a function that runs the code blocks of a page, and returns their variables."""
    shutil.copytree(ROOT / "workflows", tmp_path / "workflows", ignore=lambda *_: ["results"])
    monkeypatch.chdir(tmp_path)

    def run_blocks(page_name):
        names, page = {}, (ROOT / "docs" / page_name).read_text("utf-8")
        for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
            if language == "python":
                exec(code, names)
                continue
            for program, *arguments in map(shlex.split, code.replace("\\\n", "").splitlines()):
                if program == "python":
                    runpy.run_path(*arguments)
                else:
                    assert command(*arguments)[0] == 0
        return names

    return run_blocks


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_tutorial_runs_and_its_claims_hold(run_page):
    names = run_page("tutorial.md")

    assert names["least"] < (names["noon"]["temperature_f"] <= 32).mean() < names["most"]
    assert names["check"].verdict == "no sign of a poor fit"
    assert names["mistake"].verdict.startswith("poor fit")
    scored = pd.read_csv("scored.csv")
    assert scored["log_density"][scored["wind_speed_mph"].idxmax()] == -np.inf

    image = ff.open("image.zarr").density()
    ring, hole = image.pdf({"column": [27, 22], "row": [36, 24]})  # the first is a dead pixel
    assert ring > 10 * hole


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_seasons_workflow_recovers_seasonal_means(tmp_path, command):
    store = tmp_path / "seasons.zarr"
    quick = ["--set", "draws=0", "--set", "grid=24"]
    assert command("run", ROOT / "workflows/seasons.yaml", "-o", store, *quick)[0] == 0
    means = ff.open(store).mean({"time.dayofyear": [30, 200]})
    np.testing.assert_allclose(means, [[34, 78]] * 3, atol=6)


@pytest.mark.filterwarnings("ignore::fieldfit.DataWarning")
def test_recipes_recover_their_true_values(run_page):
    names = run_page("recipes.md")

    assert names["barrier"][0] < 20 < names["barrier"][1] < names["barrier"][0] + 3
    expected = stats.gumbel_r([[60], [80], [40]], [[18], [14], [9]]).ppf([0.9, 0.99])
    np.testing.assert_allclose(names["levels"], expected, rtol=0.15)
    assert names["century_level"][0] < expected[0, 1] < names["century_level"][1]

    energy = np.linspace(10, 1000, 100_000)
    spectrum = energy**-2.7 * (1 + 3 * np.exp(-(((energy - 90) / 6) ** 2) / 2))
    assert names["above_500"] == pytest.approx(spectrum[energy > 500].sum() / spectrum.sum(), 0.1)

    faint, bright = names["image"].sel(row=24, column=[12, 36]).values  # 2.4 times the exposure
    assert faint == pytest.approx(bright, rel=0.2)

    rows = pd.read_csv("intervals.csv", parse_dates=["time"]).dropna(subset="temperature_f")
    rows = rows[rows["time"].dt.isocalendar()["week"] % 2 == 0]
    assert rows["temperature_f"].between(rows["quantile_0.05"], rows["quantile_0.95"]).mean() > 0.75

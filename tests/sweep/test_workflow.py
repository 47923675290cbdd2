import resource
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fieldfit.errors import InputError
from fieldfit.sweep.cluster.config import load_cluster
from fieldfit.sweep.documents import parse_yaml
from fieldfit.sweep.workflow import load_workflow

ROOT = Path(__file__).parents[2]
HEADER = "data: d.csv\ny: b\n"
ALIAS_BOMB = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 30)}]}}\n" for n in range(1, 8)
)
OVER_LIMIT = {
    "256 KiB": HEADER + "# padding\n" * 30_000,
    "20 deep": HEADER + "x: " + "[" * 50_000,
    "200,000 values": ALIAS_BOMB,
    "limit of 1,000,000": HEADER + "sweep: {seed: {linear: [0, 1e12, 1000000000000]}}",
    "Reduce grid": HEADER + "grid: 1000000000",
    "GiB of memory": HEADER + "x: a\ngrid: 4000",
}


def load_text(tmp_path, text, assignments=()):
    (tmp_path / "w.yaml").write_text(text)
    return load_workflow(tmp_path / "w.yaml", assignments)


def test_yaml_1_2_scalars(tmp_path):
    workflow = load_text(
        tmp_path, "data: d.csv\ny: no\nx: on\ntolerance: 1e-3\nbounds: {no: [0, .inf]}"
    )
    [checked] = workflow.examples
    assert (checked.y, checked.x, checked.tolerance) == (("no",), ("on",), 0.001)
    assert checked.bounds == {"no": (0, None)}
    assert workflow.output == tmp_path / "w.zarr"


def test_ranges_give_round_numbers():
    sweep = load_workflow(ROOT / "workflows/wind.yaml").sweep
    assert sweep["prior.length"] == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: 8\ngrid: 9", 'line 4: found duplicate key "grid"'),
        ("grop_by: c", "Did you mean 'group_by'"),
        ("sweep: {prior.lenght: [1]}", "Did you mean 'length'"),
        ("sweep: {grid: [8, 1]}", "grid=1 is not valid"),
        ("sweep: {grid: []}", "Give a list"),
        ("sweep: {prior: {length: [1, 2]}}", "as in prior.length"),
        ("sweep: {prior.length: {log: [0, 1, 3]}}", "positive ends"),
        ("sweep: {folds: [2, 3]}", "cannot be swept"),
        ("folds: 1", "from 2 to"),
        ("keep: some", "keep='some'"),
        ("device: gpu", "cluster file"),
        ("x: [a", "line 3"),
        ("x: &x [*x]", "20 deep"),
        ("draws: 99\nparametrization: log\nprior: {coefficients: [1]}", "softmax"),
    ],
)
def test_invalid_workflow_names_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_text(tmp_path, HEADER + text)


def test_a_workflow_runs_no_code(tmp_path):
    with pytest.raises(InputError, match="line 3"):
        load_text(tmp_path, HEADER + f"x: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


def test_limits_are_refused_within_two_gigabytes(tmp_path):
    for number, text in enumerate(OVER_LIMIT.values()):
        (tmp_path / f"{number}.yaml").write_text(text)
    script = """
import glob, fieldfit as ff
for file in sorted(glob.glob("*.yaml")):
    try:
        ff.run(file)
    except ff.InputError as error:
        print(error)
"""
    completed = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9)),
    )
    for limit, line in zip(OVER_LIMIT, completed.stdout.splitlines(), strict=True):
        assert limit in line


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("ab1 \n:-[]{},&*!|>?'\"%<.", max_size=25))
def test_any_text_is_read_or_refused(text):
    try:
        value = parse_yaml(text, "it")
    except InputError as error:
        assert str(error).startswith("it")
    else:
        assert isinstance(value, dict | list | str | int | float | None)


def test_set_overrides_settings_and_sweeps(tmp_path):
    text = HEADER + "x: time.hour\nsweep: {prior.length: [1, 2], seed: [0, 1]}"
    assignments = ["prior.length=3e-1", "bounds.time.hour=[0, 23]", "sweep.prior.amplitude=[1, 4]"]
    workflow = load_text(tmp_path, text, assignments)
    assert workflow.sweep == {"seed": [0, 1], "prior.amplitude": [1, 4]}
    assert workflow.examples[0].prior.length == 0.3
    assert workflow.examples[0].bounds == {"time.hour": (0, 23)}


def test_one_axis_is_swept_and_the_other_keeps_its_value(tmp_path):
    text = HEADER + "x: a\nprior: {length: 0.5}\nsweep: {prior.length.b: [0.1]}"
    assert load_text(tmp_path, text).examples[0].prior.length == {"a": 0.5, "b": 0.1}


@pytest.mark.parametrize("file", sorted((ROOT / "cluster_configs").glob("*.yaml")), ids=str)
def test_example_clusters_load(file):
    assert load_cluster(file).kind == file.stem.split("_")[0]


@pytest.mark.parametrize(
    ("cluster", "message"),
    [
        ({"kind": "slurm"}, "device: cpu"),
        ({"kind": "slrum"}, "Did you mean 'slurm'"),
        ({"kind": "scheduler"}, "address"),
        ({"wokers": 2}, "Did you mean 'workers'"),
    ],
)
def test_invalid_cluster_names_the_cause(cluster, message):
    with pytest.raises(InputError, match=message):
        load_cluster(cluster)

"""How runs are cut into batches and placed on a device, and that no result depends on it."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fieldfit.errors import InputError
from fieldfit.sweep import cost, placement, tasks
from fieldfit.sweep.cluster.config import ClusterConfig
from fieldfit.sweep.workflow import load_workflow
from sweeping import assert_same_results, run_sweep, write_table

AUTOMATIC = dict.fromkeys(("x", "bounds", "grid", "prior")) | {"frame": "auto", "group_by": "site"}


def get_cost(**keys):
    return cost.RunCost.from_workflow(load_workflow({"data": "d.csv", **keys}, output="out.zarr"))


@given(st.lists(st.integers(0, 9), max_size=30), st.integers(1, 12))
def test_cut_gives_the_longest_groups_that_fit(sizes, capacity):
    ends = [0, *cost.cut_by_capacity(np.array(sizes), capacity)]
    assert ends[-1] == len(sizes)
    for start, end in pairwise(ends):
        assert end - start == 1 or (end - start > 0 and sum(sizes[start:end]) <= capacity)
        assert end == len(sizes) or sum(sizes[start : end + 1]) > capacity


def test_batch_size_follows_the_device_and_the_rows():
    def get_first_size(device, row_count):
        row_counts = np.full(50_000, row_count)
        return get_cost(y="y").find_batch_ends(np.arange(50_000), row_counts, device)[0]

    assert 100 <= get_first_size("cpu", 500) < 1000 <= get_first_size("gpu", 500)
    assert get_first_size("gpu", 10**6) * 10**6 <= cost.MAX_CACHED_ROWS


def test_results_do_not_depend_on_the_cut(tmp_path, monkeypatch):
    write_table(tmp_path / "d.csv", row_count=400, site=np.repeat(list("pqr"), [30, 70, 300]))
    together = run_sweep(tmp_path, **AUTOMATIC, folds=2)[0].path
    monkeypatch.setitem(cost.MAX_BATCH_CELLS, "cpu", 1)
    separate = run_sweep(tmp_path, **AUTOMATIC, folds=2, output="separate.zarr")[0].path
    assert_same_results(together, separate)


def test_runs_and_folds_are_one_batch_in_which_a_bad_fold_fails_alone(tmp_path, monkeypatch):
    table = write_table(tmp_path / "d.csv", site=np.repeat(list("pqr"), 40))
    table.loc[40:59, "b"] = 1.0  # so one fold of q trains on a constant
    table.to_csv(tmp_path / "d.csv", index=False)
    sizes, fit_jobs = [], tasks.fit_jobs

    def record_size(jobs, *args, **kwargs):
        sizes.append(len(jobs))
        return fit_jobs(jobs, *args, **kwargs)

    monkeypatch.setattr(tasks, "fit_jobs", record_size)
    _, store = run_sweep(tmp_path, **AUTOMATIC, folds={"blocks": 2})
    assert (sizes, store.read_scalar("status").tolist()) == ([9], ["done", "failed", "done"])
    assert "In a fold: Column 'b' is constant" in store.read_scalar("message")[1]


class FakeExecutor:
    """Records its launches. Its workers, or this process, report `gpu_problem`."""

    is_remote = False

    def __init__(self, gpu_problem="", **cluster):
        self.cluster, self.gpu_problem = ClusterConfig(**cluster), gpu_problem
        self.client, self.launches, self.probes, self.messages = None, [], [], []
        self.progress = SimpleNamespace(print_message=self.messages.append)

    def start(self, device):
        if self.client is None:
            self.client = device
            self.launches.append(device)

    def stop(self):
        self.client = None

    def iter_results(self, tasks):
        self.probes.append("worker" if self.client else "driver")
        yield self.gpu_problem


@pytest.fixture
def gpu_host(monkeypatch):
    """A host with one GPU and 16 cores, on which the driver must not initialise CUDA."""
    monkeypatch.setattr(placement, "list_gpus", lambda: ["0"])
    monkeypatch.setattr(placement, "find_spec", lambda name: name)
    monkeypatch.setattr(placement, "count_cores", lambda: 16)
    monkeypatch.delattr(placement, "resolve_device")


@pytest.mark.parametrize(
    ("cpu_seconds", "gpu_seconds", "task_count", "device", "launches", "probes"),
    [
        (3, 0.1, 1000, "cpu", [], []),
        (30, 5, 1000, "cpu", ["cpu"], []),
        (3000, 50, 1000, "gpu", ["gpu"], ["worker"]),
        (3000, 500, 1000, "cpu", ["cpu"], []),
        (100, 3, 1, "gpu", [], ["driver"]),
    ],
)
def test_auto_selects_the_faster_device(
    gpu_host, cpu_seconds, gpu_seconds, task_count, device, launches, probes
):
    executor = FakeExecutor()
    placed = placement.Placement(executor)
    placed.place_work(cost.Work({"cpu": cpu_seconds, "gpu": gpu_seconds}, task_count))
    assert (placed.device, executor.launches, executor.probes) == (device, launches, probes)


def test_driver_with_a_cuda_context_starts_no_workers(gpu_host):
    executor, work = FakeExecutor(device="gpu"), cost.Work({"cpu": 10, "gpu": 1}, 10)
    placed = placement.Placement(executor)
    placed.place_work(work)
    placed.place_work(replace(work.scale(1000), task_count=1000))
    assert (executor.launches, executor.probes) == ([], ["driver"])


def test_unusable_gpu_is_an_error_unless_the_device_is_auto(gpu_host):
    work = cost.Work({"cpu": 3000, "gpu": 50}, 1000)
    executor = FakeExecutor("cuFFT is missing.")
    placement.Placement(executor).place_work(work)
    assert executor.launches == ["gpu", "cpu"]
    assert executor.messages == ["Found a GPU, but using the CPU: cuFFT is missing."]
    with pytest.raises(InputError, match="device='gpu', but cuFFT is missing"):
        placement.Placement(FakeExecutor("cuFFT is missing.", device="gpu")).place_work(work)

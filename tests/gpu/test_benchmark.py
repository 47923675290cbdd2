"""The GPU benchmark runs, at small sizes, on the double, where its times are meaningless."""

import runpy
from pathlib import Path


def test_every_row_is_measured_and_the_results_equal_the_cpus(double, capsys):
    script = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))
    sides = dict.fromkeys(["hessian_side", "pass_side", "batch_side", "large_side"], 16)
    sizes = script["Sizes"](
        **sides, member_count=3, batch_rows=200, large_rows=500, call_count=1, repeat_count=0
    )
    assert script["main"](sizes) == 0
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.count("|") for row in rows] == [5] * 20
    assert [row.endswith("| yes |") for row in rows if "nats" in row] == [True, True]

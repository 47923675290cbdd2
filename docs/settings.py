"""Writes docs/settings.md from the definitions in the code: python docs/settings.py."""

from pathlib import Path

from fieldfit.config.documentation import format_table
from fieldfit.config.priors import Laplacian, Matern

INTRODUCTION = """\
# Settings

<!-- Written by docs/settings.py. -->

The same settings are arguments of `ff.fit`, keys of a [workflow file](workflows.md), and
`--set KEY=VALUE` on the command line. What you set is fixed, and what you leave is
[chosen from the data](method.md#model-selection). `density.chosen` gives the choices back in
this form. [`device`](gpu.md) is an argument of `ff.fit` too, but does not change the result.
The options of `read` are described under [Data](data.md#read-options).
"""
PRIORS = """
## Priors

In Python, write `prior=ff.Matern(length=0.2)` or `prior=ff.Laplacian([0, 1, 0.1])`. In YAML, write
`prior: {kind: matern, length: 0.2}` or `prior: {kind: laplacian, coefficients: [0, 1, 0.1]}`.
"""


def render_page():
    priors = (f"\n### {prior.__name__}\n\n{format_table(prior)}\n" for prior in (Matern, Laplacian))
    return f"{INTRODUCTION}\n{format_table()}\n{PRIORS}{''.join(priors)}"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(render_page(), encoding="utf-8")

"""Format 1, translated in memory into the schema and the documents of format 2.

Format 1 stored the field names of its release's dataclasses, and left some values to that
release's code. Those names and values are fixed here, and never follow the current model.
"""

import json
from base64 import b64decode
from pathlib import Path
from typing import Any

import numpy as np

from fieldfit.store.chunks import RunIndex
from fieldfit.store.packs import Document

STATE_ARRAY = "details/state"
"""One chunk for each kept run, which holds its fit as JSON text."""
SINGLE_AXIS_MARGIN, MULTIPLE_AXES_MARGIN = 0.75, 0.25
DEFAULT_SETTINGS: dict[str, Any] = {"correlation_time": 1.0, "periodic": {}, "discrete": []}
"""Format 1's behaviour, for each setting whose default has changed or that did not exist."""
SCALARS = {
    "status": "str",
    "message": "str",
    "energy": "float64",
    "log_evidence": "float64",
    "cv_log_likelihood": "float64",
    "rows": "int64",
    "effective_rows": "float64",
    "steps": "int64",
    "seconds": "float64",
    "device": "str",
    "kept": "bool",
}
DRAW_SCALARS = {"r_hat": "float64", "ess": "float64"}
INTERNAL_SCALARS = {"comparison": "str", "fold_scores": "str"}


def get_state_path(store: Path, index: RunIndex) -> Path:
    return store / STATE_ARRAY / ".".join(["c", *map(str, index)])


def migrate_layout(layout: Document) -> Document:
    """Return the fields of the `StoreSchema` that describes a format 1 store as it is on disk."""
    chosen_types = {variable["name"]: variable["kind"] for variable in layout["chosen"].values()}
    draw_types = DRAW_SCALARS if layout["has_draws"] else {}
    one_run = [1] * len(layout["block"])
    return {key: layout[key] for key in ("token", "datasets", "sweep", "dims", "has_draws")} | {
        "block_shape": layout["block"],
        "scalars": {
            name: {"name": name, "data_type": data_type, "is_internal": name in INTERNAL_SCALARS}
            for name, data_type in (SCALARS | draw_types | chosen_types | INTERNAL_SCALARS).items()
        },
        "chosen": {setting: variable["name"] for setting, variable in layout["chosen"].items()},
        "axes": layout["axes"],
        "views": [view | {"block_shape": one_run} for view in layout["views"]],
        "default_settings": DEFAULT_SETTINGS,
        "ranks_across_x": False,
    }


def migrate_fit(text: str, log_evidence: float) -> Document:
    """Return the document of a format 1 fit.

    Parameters
    ----------
    text
        The run's chunk of `STATE_ARRAY`.
    log_evidence
        The run's scalar of that name. `ff.save` left it out of `text`.
    """
    state = json.loads(text)
    density = _unwrap(state["meta"], state["arrays"])
    if density["known_evidence"] is None:
        density["known_evidence"] = log_evidence
    return _migrate_density(density)


def _unwrap(value: Any, arrays: Document) -> Any:
    """Remove the type tag from each object. NumPy builds no object array from bytes."""
    if isinstance(value, list):
        return [_unwrap(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "array":
        dtype, shape, data = arrays[content]
        return np.frombuffer(b64decode(data), dtype).reshape(shape).copy()
    if tag in ("settings", "mapping"):
        return content
    return {name: _unwrap(part, arrays) for name, part in content.items()}


def _migrate_density(density: Document) -> Document:
    atoms = density["heaps"]
    return {
        "distribution": {
            "x": density["x"],
            "y": density["y"],
            "dates": density["dates"],
            "frame": density["frame"]["name"],
            "transforms": list(map(_migrate_transform, density["frame"]["rulers"])),
            "values": density["values"],
            "residual": None,
            "atoms": atoms and _migrate_atoms(atoms, density["frame"]["rulers"][-1]),
            "bins": [],
        },
        "problem": _migrate_problem(density["problem"], density["x"], density["y"]),
        "report": {
            "energy": density["energy"],
            "converged": density["converged"],
            "message": density["message"],
            "history": density["records"],
            "device": density["device"],
        },
        "field": density["map_field"],
        "multiplier": density["map_multiplier"],
        "chosen": density["hyperparameters"],
        "quantiles": density["marks"],
        "row_count": density["rows"],
        "effective_row_count": density["effective_rows"],
        "log_evidence": density["known_evidence"],
        "atom_fit": atoms and atoms["kinds"] and _migrate_density(atoms["kinds"]),
        "band_factor": 1.0,
    }


def _migrate_atoms(atoms: Document, y_ruler: Document) -> Document:
    bounds = y_ruler["low"], y_ruler["high"]
    return {key: atoms[key] for key in ("values", "width", "shares")} | {"bounds": bounds}


def _migrate_transform(transform: Document) -> Document:
    cdf = transform["warp"]
    unchanged_keys = ("origin", "unit", "low", "high", "is_periodic", "log_span", "step")
    return {key: transform[key] for key in unchanged_keys} | {
        "cdf": cdf
        and {
            "knots": cdf["knots"],
            "heights": cdf["shape"],
            "mass_below": cdf["below"],
            "mass_above": cdf["above"],
            "tail_power": cdf["power"],
        },
        "location_scale": transform["pilot"],
        "wide_steps": transform["wider"],
        "tails": None,
        "extrapolation": None,
        "polynomial": None,
    }


def _migrate_problem(problem: Document, x: list[str], y: list[str]) -> Document:
    settings, shape = problem["settings"], problem["counts"].shape
    axes = [
        {
            "cell_count": cell_count,
            "edge": "periodic" if column in (settings["periodic"] or {}) else settings["boundary"],
            "margin": SINGLE_AXIS_MARGIN if len(shape) == 1 else MULTIPLE_AXES_MARGIN,
        }
        for column, cell_count in zip(x + y, shape, strict=True)
    ]
    *lengths, amplitude, smoothness, trend = problem["vector"].tolist()
    return {
        "settings": DEFAULT_SETTINGS | settings,
        "x_axes": axes[: len(x)],
        "y_axes": axes[len(x) :],
        "counts": problem["counts"],
        "log_exposure": None if problem["exposure"] is None else np.log(problem["exposure"]),
        "blur_widths": None,
        "group_counts": None,
        "censored_counts": None,
        "log_lengths": lengths,
        "log_amplitude": amplitude,
        "log_smoothness": smoothness,
        "log_trend": trend,
        "quantization_steps": problem["steps"],
        "log_jacobian": problem["log_jacobian"],
    }

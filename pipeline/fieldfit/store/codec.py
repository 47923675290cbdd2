"""Format 2 of a fit: `FitResult` to and from a *document* of plain values and arrays.

Every key is written out here, so the format follows no class or field name of the model. A
document holds all that the fit's answers depend on, the lattice and its margin included.

To store a new field: add it to its `_encode_*` and `_decode_*` function, give it the value that
stands for format 1's behaviour in `migrations`, and update `tests/store/test_codec.py`.
"""

import numpy as np
from numpy.typing import NDArray

from fieldfit.config.settings import parse_settings
from fieldfit.distributions.base import Distribution
from fieldfit.distributions.discrete import DiscreteDistribution
from fieldfit.distributions.integer_bins import IntegerBins
from fieldfit.distributions.mixture import MixtureDistribution, PointMasses, build_distribution
from fieldfit.fitting.problem import BinnedProblem
from fieldfit.fitting.result import FitResult, SolverReport
from fieldfit.frames.cdf_transform import CdfTransform
from fieldfit.frames.extrapolation import Extrapolation
from fieldfit.frames.frame import AxisTransform, Frame
from fieldfit.frames.polynomial import Polynomial
from fieldfit.frames.tail_model import TailModel
from fieldfit.store.packs import Document
from fieldfit_kernels.axis import Axis
from fieldfit_kernels.lattice import Lattice
from fieldfit_kernels.observation import Observation

MIN_PREDICTED_CELLS = 4096
"""Below this size, predicting the density from the field costs more time than it saves."""


def encode_fit(fit: FitResult) -> Document:
    """Return the document from which `decode_fit` rebuilds `fit` exactly."""
    return {
        "distribution": _encode_distribution(fit),
        "problem": _encode_problem(fit.problem),
        "report": _encode_report(fit.report),
        "field": fit.field,
        "multiplier": fit.multiplier,
        "chosen": fit.hyperparameters,
        "quantiles": fit.quantiles,
        "row_count": fit.row_count,
        "effective_row_count": fit.effective_row_count,
        "log_evidence": fit.log_evidence,
        "atom_fit": fit.atom_fit and encode_fit(fit.atom_fit),
        "band_factor": fit.band_factor,
    }


def decode_fit(document: Document) -> FitResult:
    """Rebuild a fit. A malformed `document` raises `LookupError`, `TypeError` or `ValueError`."""
    return FitResult(
        distribution=_decode_distribution(document["distribution"], document["field"]),
        problem=_decode_problem(document["problem"]),
        report=_decode_report(document["report"]),
        field=document["field"],
        multiplier=document["multiplier"],
        hyperparameters=document["chosen"],
        quantiles=document["quantiles"],
        row_count=document["row_count"],
        effective_row_count=document["effective_row_count"],
        log_evidence=document["log_evidence"],
        atom_fit=document["atom_fit"] and decode_fit(document["atom_fit"]),
        dates=tuple(document["distribution"]["dates"]),
        band_factor=document["band_factor"],
    )


def _encode_distribution(fit: FitResult) -> Document:
    distribution, continuous = fit.distribution, fit.distribution.continuous
    atoms = distribution.point_masses if isinstance(distribution, MixtureDistribution) else None
    bins = distribution.bins if isinstance(distribution, DiscreteDistribution) else ()
    residual = _compute_residual(continuous.values, fit.field, continuous.y_ndim)
    return {
        "x": fit.settings.x,
        "y": fit.settings.y,
        "dates": fit.dates,
        "frame": continuous.frame.name,
        "transforms": list(map(_encode_transform, continuous.frame.transforms)),
        "values": continuous.values if residual is None else None,
        "residual": residual,
        "atoms": atoms and _encode_atoms(atoms),
        "bins": list(map(_encode_bins, bins)),
    }


def _decode_distribution(document: Document, field: NDArray[np.float64]) -> Distribution:
    x, y, values = tuple(document["x"]), tuple(document["y"]), document["values"]
    if values is None:
        bits = _predict_bits(field, len(y)) + document["residual"]
        values = np.maximum(bits, 0).view(np.float64)  # another CPU's exp may underflow earlier
    transforms = tuple(map(_decode_transform, document["transforms"]))
    distribution = build_distribution(
        frame=Frame(name=document["frame"], transforms=transforms, x_ndim=len(x)),
        values=values,
        point_masses=document["atoms"] and _decode_atoms(document["atoms"]),
    )
    bins = tuple(map(_decode_bins, document["bins"]))
    return DiscreteDistribution(distribution.continuous, bins) if bins else distribution


def _compute_residual(
    values: NDArray[np.float64], field: NDArray[np.float64], y_ndim: int
) -> NDArray[np.int16] | None:
    """Return `values` − softmax(`field`) in units in the last place, or None if that is large.

    Unless a fit averages several models, its density is the softmax of its field but for rounding.
    """
    if values.size < MIN_PREDICTED_CELLS or values.shape != field.shape:
        return None
    difference = np.asarray(values, np.float64).view(np.int64) - _predict_bits(field, y_ndim)
    residual = difference.astype(np.int16)
    return residual if np.array_equal(residual, difference) else None


def _predict_bits(field: NDArray[np.float64], y_ndim: int) -> NDArray[np.int64]:
    """Return the bit patterns of e^`field`, normalised to a mean of 1 over the y axes."""
    y_axes = tuple(range(-y_ndim, 0))
    values = np.subtract(field, field.max(axis=y_axes, keepdims=True), dtype=np.float64, order="C")
    np.exp(values, out=values)
    values *= 1 / values.mean(axis=y_axes, keepdims=True)
    return np.asarray(values.view(np.int64))


def _encode_bins(bins: IntegerBins) -> Document:
    return {"starts": bins.starts, "sizes": bins.sizes, "slopes": bins.slopes}


def _decode_bins(document: Document) -> IntegerBins:
    return IntegerBins(
        starts=document["starts"], sizes=document["sizes"], slopes=document["slopes"]
    )


def _encode_atoms(atoms: PointMasses) -> Document:
    return {
        "values": atoms.values,
        "width": atoms.width,
        "shares": atoms.shares,
        "bounds": atoms.bounds,
    }


def _decode_atoms(document: Document) -> PointMasses:
    return PointMasses(
        values=document["values"],
        width=document["width"],
        shares=document["shares"],
        bounds=tuple(document["bounds"]),
    )


def _encode_transform(transform: AxisTransform) -> Document:
    return {
        "origin": transform.origin,
        "unit": transform.unit,
        "low": transform.low,
        "high": transform.high,
        "is_periodic": transform.is_periodic,
        "log_span": transform.log_span,
        "cdf": transform.cdf and _encode_cdf(transform.cdf),
        "location_scale": transform.location_scale,
        "step": transform.step,
        "wide_steps": transform.wide_steps,
        "tails": transform.tails and _encode_tails(transform.tails),
        "extrapolation": transform.extrapolation and _encode_extrapolation(transform.extrapolation),
        "polynomial": transform.polynomial and _encode_polynomial(transform.polynomial),
    }


def _decode_transform(document: Document) -> AxisTransform:
    return AxisTransform(
        origin=document["origin"],
        unit=document["unit"],
        low=document["low"],
        high=document["high"],
        is_periodic=document["is_periodic"],
        log_span=document["log_span"] and tuple(document["log_span"]),
        cdf=document["cdf"] and _decode_cdf(document["cdf"]),
        location_scale=document["location_scale"],
        step=document["step"],
        wide_steps=document["wide_steps"],
        tails=document["tails"] and _decode_tails(document["tails"]),
        extrapolation=document["extrapolation"]
        and _decode_extrapolation(document["extrapolation"]),
        polynomial=document["polynomial"] and _decode_polynomial(document["polynomial"]),
    )


def _encode_tails(tails: TailModel) -> Document:
    return {
        "threshold": tails.threshold,
        "length": tails.length,
        "threshold_hazard": tails.threshold_hazard,
        "row_count": tails.row_count,
        "shape": tails.shape,
        "shape_error": tails.shape_error,
    }


def _decode_tails(document: Document) -> TailModel:
    return TailModel(
        threshold=document["threshold"],
        length=document["length"],
        threshold_hazard=document["threshold_hazard"],
        row_count=document["row_count"],
        shape=document["shape"],
        shape_error=document["shape_error"],
    )


def _encode_polynomial(model: Polynomial) -> Document:
    return {
        "centre": model.centre,
        "half_width": model.half_width,
        "coefficients": model.coefficients,
    }


def _decode_polynomial(document: Document) -> Polynomial:
    return Polynomial(
        centre=document["centre"],
        half_width=document["half_width"],
        coefficients=document["coefficients"],
    )


def _encode_extrapolation(model: Extrapolation) -> Document:
    return {
        "edge": model.edge,
        "trend": model.trend,
        "growth": model.growth,
        "centre": model.centre,
        "spread": model.spread,
    }


def _decode_extrapolation(document: Document) -> Extrapolation:
    return Extrapolation(
        edge=document["edge"],
        trend=document["trend"],
        growth=document["growth"],
        centre=document["centre"],
        spread=document["spread"],
    )


def _encode_cdf(cdf: CdfTransform) -> Document:
    return {
        "knots": cdf.knots,
        "heights": cdf.shape,
        "mass_below": cdf.below,
        "mass_above": cdf.above,
        "tail_power": cdf.power,
    }


def _decode_cdf(document: Document) -> CdfTransform:
    return CdfTransform(
        knots=document["knots"],
        shape=document["heights"],
        below=document["mass_below"],
        above=document["mass_above"],
        power=document["tail_power"],
    )


def _encode_problem(problem: BinnedProblem) -> Document:
    *lengths, amplitude, smoothness, trend = problem.log_hyperparameters.tolist()
    return {
        "settings": problem.settings.model_dump(mode="json"),  # its keys are public names
        "x_axes": list(map(_encode_axis, problem.lattice.x)),
        "y_axes": list(map(_encode_axis, problem.lattice.y)),
        "counts": problem.counts,
        "log_exposure": problem.observation.log_exposure,
        "blur_widths": problem.observation.blur_widths,
        "group_counts": problem.observation.group_counts,
        "censored_counts": problem.observation.censored_counts,
        "log_lengths": lengths,
        "log_amplitude": amplitude,
        "log_smoothness": smoothness,
        "log_trend": trend,
        "quantization_steps": problem.quantization_steps,
        "log_jacobian": problem.log_jacobian,
    }


def _decode_problem(document: Document) -> BinnedProblem:
    shared = [document[key] for key in ("log_amplitude", "log_smoothness", "log_trend")]
    return BinnedProblem(
        settings=parse_settings(document["settings"]),
        lattice=Lattice(
            x=tuple(map(_decode_axis, document["x_axes"])),
            y=tuple(map(_decode_axis, document["y_axes"])),
        ),
        counts=document["counts"],
        observation=Observation(
            log_exposure=document["log_exposure"],
            blur_widths=document["blur_widths"],
            group_counts=document["group_counts"],
            censored_counts=document["censored_counts"],
        ),
        log_hyperparameters=np.array([*document["log_lengths"], *shared]),
        quantization_steps=document["quantization_steps"],
        log_jacobian=document["log_jacobian"],
    )


def _encode_axis(axis: Axis) -> Document:
    return {"cell_count": axis.cell_count, "edge": axis.edge, "margin": axis.margin}


def _decode_axis(document: Document) -> Axis:
    return Axis(cell_count=document["cell_count"], edge=document["edge"], margin=document["margin"])


def _encode_report(report: SolverReport) -> Document:
    return {
        "energy": report.energy,
        "converged": report.converged,
        "message": report.message,
        "history": report.history,  # columns: energy, step length, residual
        "device": report.device,
    }


def _decode_report(document: Document) -> SolverReport:
    return SolverReport(
        energy=document["energy"],
        converged=document["converged"],
        message=document["message"],
        history=document["history"],
        device=document["device"],
    )

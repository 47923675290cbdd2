"""Format 2 of a `RegressionResult`, and the choice between it and `codec`.

Unlike a lattice fit's, this document holds the x and y of the training rows.
"""

from fieldfit.config.settings import parse_settings
from fieldfit.fitting.result import FitResult
from fieldfit.regression.classifier import Classifier
from fieldfit.regression.columns import Levels, PredictorColumn
from fieldfit.regression.continuous import ContinuousModel, MemberScaling
from fieldfit.regression.distribution import Response
from fieldfit.regression.extrapolation import Extrapolation
from fieldfit.regression.process.covariance import Covariance
from fieldfit.regression.process.encoding import FeatureEncoder, NumericScale
from fieldfit.regression.process.ensemble import Ensemble
from fieldfit.regression.process.hyperparameters import Hyperparameters
from fieldfit.regression.process.partition import Partition
from fieldfit.regression.process.prediction import SolvedProcess
from fieldfit.regression.result import AnyResult, RegressionModel, RegressionResult
from fieldfit.regression.scale import ScaleModel
from fieldfit.regression.shape import ShapeModel
from fieldfit.regression.warp import Warp
from fieldfit.store.codec import decode_fit, encode_fit
from fieldfit.store.packs import Document

HYPERPARAMETER_KEYS = (
    "log_smooth_variance", "log_scales", "rank_logits", "metric", "log_product_variance",
    "weight_logits", "log_rates", "log_additive_variances", "log_noise", "noise_coefficients",
    "amplitude_coefficients", "loss_parameters",
)  # fmt: skip
"""In the order of the fields of `Hyperparameters`."""


def encode_result(fit: AnyResult) -> Document:
    """Return the document from which `decode_result` rebuilds `fit` exactly."""
    if isinstance(fit, FitResult):
        return encode_fit(fit)
    model = fit.model
    return {
        "kind": "regression",
        "settings": fit.settings.model_dump(mode="json"),
        "x_columns": list(map(_encode_column, model.x_columns)),
        "response": _encode_response(model.response),
        "shares": model.shares,
        "classifier": model.classifier and _encode_classifier(model.classifier),
        "continuous": model.continuous and _encode_continuous(model.continuous),
        "y_labels": fit.y_levels and fit.y_levels.labels,
        "example_x": fit.example_x,
        "device": fit.device,
        "row_count": fit.row_count,
        "effective_row_count": fit.effective_row_count,
        "log_evidence": fit.log_evidence,
        "dates": fit.dates,
    }


def decode_result(document: Document) -> AnyResult:
    """Rebuild a fit of either kind. It raises as `decode_fit` does."""
    if document.get("kind") != "regression":
        return decode_fit(document)
    return RegressionResult(
        settings=parse_settings(document["settings"]),
        model=RegressionModel(
            x_columns=tuple(map(_decode_column, document["x_columns"])),
            response=_decode_response(document["response"]),
            shares=document["shares"],
            classifier=document["classifier"] and _decode_classifier(document["classifier"]),
            continuous=document["continuous"] and _decode_continuous(document["continuous"]),
        ),
        y_levels=document["y_labels"] and Levels(tuple(document["y_labels"])),
        example_x=document["example_x"],
        device=document["device"],
        row_count=document["row_count"],
        effective_row_count=document["effective_row_count"],
        log_evidence=document["log_evidence"],
        dates=tuple(document["dates"]),
    )


def _encode_column(column: PredictorColumn) -> Document:
    return {
        "labels": column.levels and column.levels.labels,
        "period": column.period,
        "has_examples": column.has_examples,
    }


def _decode_column(document: Document) -> PredictorColumn:
    return PredictorColumn(
        levels=None if document["labels"] is None else Levels(tuple(document["labels"])),
        period=document["period"] and tuple(document["period"]),
        has_examples=document["has_examples"],
    )


def _encode_response(response: Response) -> Document:
    return {
        "atom_values": response.atom_values,
        "step": response.step,
        "spike_width": response.spike_width,
        "is_discrete": response.is_discrete,
        "limits": response.limits,
        "bounds": response.bounds,
    }


def _decode_response(document: Document) -> Response:
    return Response(
        atom_values=document["atom_values"],
        step=document["step"],
        spike_width=document["spike_width"],
        is_discrete=document["is_discrete"],
        limits=tuple(document["limits"]),
        bounds=tuple(document["bounds"]),
    )


def _encode_classifier(classifier: Classifier) -> Document:
    return {
        "ensemble": _encode_ensemble(classifier.ensemble),
        "classes": classifier.classes,
        "shares": classifier.shares,
        "linear_coefficients": classifier.linear_coefficients,
        "stacking_coefficients": classifier.stacking_coefficients,
    }


def _decode_classifier(document: Document) -> Classifier:
    return Classifier(
        ensemble=_decode_ensemble(document["ensemble"]),
        classes=document["classes"],
        shares=document["shares"],
        linear_coefficients=document["linear_coefficients"],
        stacking_coefficients=document["stacking_coefficients"],
    )


def _encode_continuous(model: ContinuousModel) -> Document:
    return {
        "ensemble": _encode_ensemble(model.ensemble),
        "y": model.y,
        "scalings": list(map(_encode_scaling, model.scalings)),
        "scale_intercept": model.scale.intercept,
        "scale_coefficients": model.scale.coefficients,
        "scale_feature_ranges": model.scale.feature_ranges,
        "degrees": model.scale.degrees,
        "isolation_threshold": model.extrapolation.threshold,
        "isolation_limit": model.extrapolation.limit,
        "isolation_slope": model.extrapolation.slope,
        "scale_quantiles": model.scale_quantiles,
        "lattice_fit": encode_fit(model.shape.lattice_fit),
        "shape_coefficients": model.shape.coefficients,
    }


def _decode_continuous(document: Document) -> ContinuousModel:
    return ContinuousModel(
        ensemble=_decode_ensemble(document["ensemble"]),
        y=document["y"],
        scalings=tuple(map(_decode_scaling, document["scalings"])),
        scale=ScaleModel(
            intercept=document["scale_intercept"],
            coefficients=document["scale_coefficients"],
            feature_ranges=document["scale_feature_ranges"],
            degrees=document["degrees"],
        ),
        extrapolation=Extrapolation(
            threshold=document["isolation_threshold"],
            limit=document["isolation_limit"],
            slope=document["isolation_slope"],
        ),
        scale_quantiles=document["scale_quantiles"],
        shape=ShapeModel(decode_fit(document["lattice_fit"]), document["shape_coefficients"]),
    )


def _encode_scaling(scaling: MemberScaling) -> Document:
    return {
        "warp_knots": scaling.warp.knots,
        "warp_unit": scaling.warp.unit,
        "warp_coefficients": scaling.warp.coefficients,
        "location_quantiles": scaling.location_quantiles,
        "typical_deviation": scaling.typical_deviation,
        "centre": scaling.centre,
        "shrinkage": scaling.shrinkage,
    }


def _decode_scaling(document: Document) -> MemberScaling:
    return MemberScaling(
        warp=Warp(document["warp_knots"], document["warp_unit"], document["warp_coefficients"]),
        location_quantiles=document["location_quantiles"],
        typical_deviation=document["typical_deviation"],
        centre=document["centre"],
        shrinkage=document["shrinkage"],
    )


def _encode_ensemble(ensemble: Ensemble) -> Document:
    encoder = ensemble.encoder
    return {
        "predictors": ensemble.predictors,
        "weights": ensemble.weights,
        "scales": [
            {"mean": s.mean, "deviation": s.deviation, "knots": s.knots, "ranks": s.ranks}
            for s in encoder.scales
        ],
        "whitening": encoder.whitening,
        "indicator_columns": encoder.indicator_columns,
        "indicator_codes": encoder.indicator_codes,
        "members": list(map(_encode_process, ensemble.members)),
    }


def _decode_ensemble(document: Document) -> Ensemble:
    encoder = FeatureEncoder(
        scales=tuple(
            NumericScale(s["mean"], s["deviation"], s["knots"], s["ranks"])
            for s in document["scales"]
        ),
        whitening=document["whitening"],
        indicator_columns=document["indicator_columns"],
        indicator_codes=document["indicator_codes"],
    )
    members = tuple(_decode_process(member, encoder) for member in document["members"])
    return Ensemble(document["predictors"], document["weights"], encoder, members)


def _encode_process(process: SolvedProcess) -> Document:
    return {
        "parameters": dict(zip(HYPERPARAMETER_KEYS, process.covariance.parameters, strict=True)),
        "directions": process.partition.directions,
        "thresholds": process.partition.thresholds,
        "children": process.partition.children,
        "supports": process.supports,
        "alphas": process.alphas,
        "precisions": process.precisions,
    }


def _decode_process(document: Document, encoder: FeatureEncoder) -> SolvedProcess:
    parameters = Hyperparameters(*(document["parameters"][key] for key in HYPERPARAMETER_KEYS))
    return SolvedProcess(
        covariance=Covariance(parameters, encoder.indicator_columns),
        partition=Partition(document["directions"], document["thresholds"], document["children"]),
        supports=document["supports"],
        alphas=document["alphas"],
        precisions=document["precisions"],
    )

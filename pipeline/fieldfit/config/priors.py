"""The values of the `prior` setting."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from fieldfit.config.validation import STRICT_CONFIG, explain_validation_error, to_builtin
from fieldfit.errors import InputError

Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]

MAX_SMOOTHNESS = 50
"""At this ν the Matérn covariance is practically its limit, the squared exponential."""
MAX_LAPLACIAN_POWER = 8
"""Keeps the powers of the greatest eigenvalue of L finite on a fine lattice."""


class _PriorSettings(BaseModel):
    """Takes its fields by position too, and reports errors as any other setting does."""

    model_config = STRICT_CONFIG

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if args:
            kwargs = dict(zip(type(self).model_fields, args, strict=False), **kwargs)
        values = to_builtin(kwargs)
        try:
            super().__init__(**values)
        except ValidationError as error:
            message = explain_validation_error(error, values, type(self), "prior.")
            raise InputError(message) from None


class Matern(_PriorSettings):
    """A Matérn prior for the log density. A parameter left as `None` is chosen from the data.

    Parameters
    ----------
    length : float or dict, optional
        The correlation length as a fraction of the framed axis, or `{column: length}`.
    amplitude : float, optional
        The standard deviation of the field.
    smoothness : float, optional
        The Matérn ν, at most 50: how often the field can be differentiated.
    trend : float, optional
        The standard deviation of an overall slope and curvature along y. If it is left out and
        `amplitude` is given, it is 0.

    Examples
    --------
    >>> Matern(length={"speed": 0.2}, smoothness=2.5)
    Matern(length={'speed': 0.2}, amplitude=None, smoothness=2.5, trend=None)
    """

    length: Positive | dict[str, Positive] | None = Field(
        default=None,
        description="correlation length as a fraction of the framed axis, or `{column: length}`",
    )
    amplitude: Positive | None = Field(default=None, description="standard deviation of the field")
    smoothness: Annotated[float, Field(gt=0, le=MAX_SMOOTHNESS)] | None = Field(
        default=None,
        description=f"the Matérn ν, at most {MAX_SMOOTHNESS}: how often the field can be "
        "differentiated",
    )
    trend: NonNegative | None = Field(
        default=None,
        description="standard deviation of an overall slope and curvature along y; "
        "0 if `amplitude` is given",
    )
    kind: Literal["matern"] = Field(default="matern", repr=False)


class Laplacian(_PriorSettings):
    """A prior with precision K = Σ coefficients[k] · Lᵏ, where L = −Σ axis_weights[column] · ∂².

    Parameters
    ----------
    coefficients : sequence of float
        The weight of each power of L, from the zeroth to at most the eighth. None is negative,
        and at least one is positive.
    axis_weights : dict, optional
        `{column: weight}`, the weight of each axis in L. It is 1 where not given.

    Examples
    --------
    >>> Laplacian([0, 1, 0.1], axis_weights={"speed": 2})
    Laplacian(coefficients=(0.0, 1.0, 0.1), axis_weights={'speed': 2.0})
    """

    coefficients: tuple[NonNegative, ...] = Field(
        description="the weight of each power of L, from the zeroth",
        max_length=MAX_LAPLACIAN_POWER + 1,
    )
    axis_weights: dict[str, Positive] | None = Field(
        default=None, description="the weight of each column in L; 1 where not given"
    )
    kind: Literal["laplacian"] = Field(default="laplacian", repr=False)


def _infer_kind(prior: Any) -> Any:
    if isinstance(prior, Mapping):
        kind = prior.get("kind", "laplacian" if "coefficients" in prior else "matern")
        return {**prior, "kind": str(kind).lower()}
    return Matern() if prior is None else prior


PriorSetting = Annotated[
    Matern | Laplacian, Field(discriminator="kind"), BeforeValidator(_infer_kind)
]

"""Probability densities p(y) and p(y|x) from data, by Bayesian field theory."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fieldfit.resources import reduce_address_space_reservations

if TYPE_CHECKING:
    from fieldfit.analysis.results import Results as Results
    from fieldfit.analysis.results import open as open
    from fieldfit.api.density import Density as Density
    from fieldfit.api.fit import fit as fit
    from fieldfit.api.posterior import Posterior as Posterior
    from fieldfit.config.priors import Laplacian as Laplacian
    from fieldfit.config.priors import Matern as Matern
    from fieldfit.errors import ConvergenceWarning as ConvergenceWarning
    from fieldfit.errors import DataWarning as DataWarning
    from fieldfit.errors import InputError as InputError
    from fieldfit.sklearn import DensityEstimator as DensityEstimator
    from fieldfit.store.save import save as save
    from fieldfit.sweep.run import run as run

reduce_address_space_reservations()  # before Arrow is imported

# Each name loads on first use, so that a small job never waits for Dask or Matplotlib.
_MODULE_BY_NAME = {
    "ConvergenceWarning": "errors",
    "DataWarning": "errors",
    "Density": "api.density",
    "DensityEstimator": "sklearn",
    "InputError": "errors",
    "Laplacian": "config.priors",
    "Matern": "config.priors",
    "Posterior": "api.posterior",
    "Results": "analysis.results",
    "fit": "api.fit",
    "open": "analysis.results",
    "run": "sweep.run",
    "save": "store.save",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    # Tools that fetch every listed name must not need the optional scikit-learn.
    return [*(_MODULE_BY_NAME.keys() - {"DensityEstimator"}), "__version__"]

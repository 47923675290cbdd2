"""`ff.save`: a store of one run, from a `Density`."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic_core import to_jsonable_python

from fieldfit.api.density import Density
from fieldfit.errors import InputError
from fieldfit.fitting.result import FitResult
from fieldfit.store.locking import has_store, lock_store, replace_directory_atomically
from fieldfit.store.records import RunRecord
from fieldfit.store.refinement import refine_axes
from fieldfit.store.run_arrays import TabulatedRun
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.schema import StoreSchema
from fieldfit.store.tabulation import tabulate_fits
from fieldfit.store.writer import StoreWriter

DATASET_NAME = "data"


def save(density: Density, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a density as a zarr store of one run, which `ff.open` and xarray can read.

    Parameters
    ----------
    density
        The result of `ff.fit`.
    path
        The directory to create.
    overwrite
        Whether to replace a store at `path`. Any other directory or file is never replaced.

    Examples
    --------
    >>> import fieldfit as ff, tempfile
    >>> density = ff.fit({"height": [1.62, 1.70, 1.74, 1.81]}, y="height")
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     ff.save(density, f"{directory}/height.zarr")
    ...     ff.open(f"{directory}/height.zarr").density().energy == density.energy
    True
    """
    if not isinstance(density, Density):
        raise InputError(
            f"ff.save takes the Density that ff.fit returns, not a {type(density).__name__}."
        )
    store = Path(path).expanduser().resolve()
    has_store(store)  # refuses a foreign path before a lock file is created beside it
    with lock_store(store):
        if has_store(store) and not overwrite:
            raise InputError(f"{path} already holds a store. Pass overwrite=True to replace it.")
        with replace_directory_atomically(store) as new_path:
            _write_store(density, new_path)


def _write_store(density: Density, path: Path) -> None:
    fit = replace(density.result, log_evidence=density.log_evidence)
    schema = StoreSchema.create([DATASET_NAME], {}, has_draws=False)
    if isinstance(fit, FitResult):
        schema.add_view(fit.settings.x, fit.settings.y, fit.build_grid())
    else:
        schema.add_regression_view(fit.settings.x, fit.settings.y)
    schema.column_attributes = {c: dict(each) for c, each in density.column_attributes.items()}
    attributes = {"workflow": to_jsonable_python(dict(density.settings)), "fingerprints": {}}
    writer = StoreWriter(path, ScalarTable(schema), attributes)
    record = RunRecord.from_fit(fit)
    record.scalars["seconds"] = np.nan
    run = TabulatedRun((0,), fit, tabulate_fits(writer.arrays, [fit], 0, "cpu")[0].tables)
    (record.arrays,) = writer.arrays.write_batch([run])
    writer.record_batch([(run.index, record)])
    writer.flush()
    refine_axes(writer)

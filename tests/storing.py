"""Helpers for the tests of stores, which write given fits without running a sweep."""

import xarray as xr

from fieldfit.distributions.batch import tabulate_many
from fieldfit.store.maintenance import open_writer
from fieldfit.store.reader import Store
from fieldfit.store.records import RunRecord
from fieldfit.store.run_arrays import TabulatedRun
from fieldfit.store.scalar_table import ScalarTable
from fieldfit.store.schema import StoreSchema

ATTRIBUTES = {"workflow": {}, "fingerprints": {}}


def create_schema(datasets, fit, axes=None):
    """Return a schema with one run for each dataset, by default on the axes that suit `fit`."""
    schema = StoreSchema.create(datasets, {}, has_draws=False)
    schema.add_view(fit.settings.x, fit.settings.y, axes or fit.build_grid())
    return schema


def create_store(path, schema):
    return open_writer(path, ScalarTable(schema), ATTRIBUTES)


def resume_store(path, new_datasets=()):
    store = Store(path)
    schema = store.schema.model_copy(deep=True)
    schema.extend(new_datasets, {})
    attributes = {"workflow": store.workflow, "fingerprints": store.fingerprints}
    return open_writer(path, ScalarTable(schema, store), attributes)


def write_fits(writer, fits, start=0):
    """Write `fits` as one batch of consecutive runs, and flush."""
    arrays = writer.arrays
    tables = tabulate_many([fit.distribution for fit in fits], arrays.get_axes(fits[0]))
    runs = [
        TabulatedRun((number,), fit, {"density": table})
        for number, (fit, table) in enumerate(zip(fits, tables, strict=True), start)
    ]
    records = [(run.index, RunRecord.from_fit(run.fit)) for run in runs]
    for (_, record), result in zip(records, arrays.write_batch(runs), strict=True):
        record.arrays = result
    writer.record_batch(records)
    writer.flush()


def load_dataset(path):
    return xr.open_zarr(path, chunks=None).load()


def list_files(path):
    return sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())

"""Reading a store of any format, at any moment of a sweep. Nothing here writes."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fieldfit.errors import InputError
from fieldfit.store.chunks import (
    ChecksumError,
    RunIndex,
    get_block_region,
    iter_blocks,
    locate_run,
    read_chunk,
)
from fieldfit.store.metadata import read_attributes, read_token
from fieldfit.store.migrations import get_state_path, migrate_fit, migrate_layout
from fieldfit.store.packs import Document, get_pack_path, read_document
from fieldfit.store.schema import FORMAT_VERSION, MAX_RUNS, STATUSES, StoreSchema
from fieldfit.store.tables import get_table_arrays
from fieldfit.store.variables import View

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    from fieldfit.api.density import Density
    from fieldfit.regression.result import AnyResult

REPAIR_HINT = "Run its workflow again, which recomputes what was lost."


@dataclass(frozen=True)
class ScalarBlocks:
    """What can be read of a scalar. Runs in unreadable blocks have the fill value."""

    values: NDArray[Any]
    missing_blocks: list[RunIndex]
    corrupt_blocks: list[RunIndex]


class Store:
    """A store's schema as it was when opened, and its runs as they are when they are read.

    A run is identified by its *number*: its flat position in `schema.shape`, which is its row in
    `read_runs()`.

    Parameters
    ----------
    path
        The directory that `fieldfit run` or `ff.save` wrote.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        attributes = read_attributes(self.path)
        damage_message = f"The attributes of {path} are damaged. Make it again with --overwrite."
        if attributes is None:
            if read_token(self.path):
                raise InputError(damage_message)
            problem = "is not a fieldfit store" if self.path.exists() else "does not exist"
            raise InputError(
                f"{path} {problem}. Give the directory that `fieldfit run` or `ff.save` wrote."
            )
        self.format_version: int = attributes["format_version"]
        if self.format_version not in (1, FORMAT_VERSION):
            raise InputError(
                f"{path} has store format {self.format_version}, written by fieldfit "
                f"{attributes['package_version']}, which is newer than the format "
                f"{FORMAT_VERSION} that this version reads. Upgrade fieldfit."
            )
        try:
            self.schema = _parse_schema(attributes["layout"], self.format_version)
            self.workflow: dict[str, Any] = json.loads(attributes["workflow"])
            self.fingerprints: dict[str, Any] = json.loads(attributes["fingerprints"])
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(damage_message) from error

    def open_dataset(self, **options: Any) -> "xr.Dataset":
        """Return the store as lazy xarray, in the store's order. `options` go to `open_zarr`."""
        import xarray as xr

        try:
            dataset: xr.Dataset = xr.open_zarr(self.path, **options)
        except (FileNotFoundError, ValueError) as error:
            raise InputError(f"The metadata of {self.path} is damaged. {REPAIR_HINT}") from error
        return dataset

    def get_run_index(self, number: int) -> RunIndex:
        """Return a run's position along each of `schema.run_dims`."""
        return self.schema.get_run_index(number)

    def read_scalar(self, key: str) -> NDArray[Any]:
        """Return one of `schema.scalars` for every run, in `schema.shape`."""
        blocks = self.read_valid_blocks(key)
        if blocks.corrupt_blocks:
            raise InputError(f"A chunk of {key!r} in {self.path} is damaged. {REPAIR_HINT}")
        return blocks.values

    def read_valid_blocks(self, key: str) -> ScalarBlocks:
        """Read one of `schema.scalars`, and list the blocks that cannot be read."""
        schema = self.schema
        blocks = ScalarBlocks(schema.scalars[key].create_fill_array(schema.shape), [], [])
        for block_index in iter_blocks(schema.shape, schema.block_shape):
            try:
                chunk = self._read_scalar_block(key, block_index)
            except FileNotFoundError:
                blocks.missing_blocks.append(block_index)
            except ChecksumError:
                blocks.corrupt_blocks.append(block_index)
            else:
                part = blocks.values[get_block_region(block_index, schema.block_shape)]
                part[...] = chunk[tuple(map(slice, part.shape))]
        return blocks

    def count_statuses(self) -> dict[str, int]:
        """Return the number of runs that have each status."""
        statuses = self.read_scalar("status")
        return {status: int((statuses == status).sum()) for status in STATUSES}

    def read_runs(self, keys: Iterable[str] | None = None) -> "pd.DataFrame":
        """Return a row for each run, with its dimensions and the scalars of `keys`.

        By default those are the public scalars and `comparison`.
        """
        if keys is None:
            public_keys = [k for k, scalar in self.schema.scalars.items() if not scalar.is_internal]
            keys = [*public_keys, "comparison"]
        # `status` is written last. When it is read first, the rest is at least as recent.
        scalars = {key: self.read_scalar(key) for key in dict.fromkeys(["status", *keys])}
        return build_run_table(self.schema, scalars)

    def read_fold_scores(self, numbers: Iterable[int]) -> list[NDArray[np.float64]]:
        """Return each run's folds, shape (folds, 2): mean held-out log density, and weight."""
        texts = self.read_scalar("fold_scores").ravel()
        return [np.array(json.loads(texts[n] or "[]"), float).reshape(-1, 2) for n in numbers]

    def read_table(self, number: int, view: View, role: str) -> NDArray[np.float64] | None:
        """Return a run's `density` or band on the axes of `view`, or None if it is unreadable."""
        array = get_table_arrays(self.path, self.schema, view)[role]
        try:
            return array.read_table(self.get_run_index(number))
        except FileNotFoundError, ChecksumError:
            return None

    def read_density(self, number: int) -> "Density":
        """Return a kept run's `Density`, exactly as it was fitted."""
        from fieldfit.api.density import Density

        return Density(self.read_fit(self.get_run_index(number)), self.schema.column_attributes)

    def read_fit(self, index: RunIndex) -> "AnyResult":
        """Return a kept run's fit. Otherwise raise an `InputError` that says why there is none."""
        from fieldfit.store.regression_codec import decode_result

        try:
            if self._read_value("kept", index):
                return decode_result(self._read_document(index))
        except FileNotFoundError, ChecksumError:
            if self.format_version == 1 and (upgraded := Store(self.path)).format_version > 1:
                return upgraded.read_fit(index)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"A density in {self.path} is damaged ({error}). Make it again with --overwrite."
            ) from error
        raise InputError(self._explain_missing_fit(index))

    def _read_document(self, index: RunIndex) -> Document:
        if self.format_version == 1:
            text = read_chunk(get_state_path(self.path, index), "str")[0]
            return migrate_fit(text, float(self._read_value("log_evidence", index)))
        pack_path = get_pack_path(self.path, int(self._read_value("pack", index)))
        return read_document(pack_path, int(self._read_value("pack_offset", index)))

    def _read_value(self, key: str, index: RunIndex) -> Any:
        block_index, offset = locate_run(index, self.schema.block_shape)
        return self._read_scalar_block(key, block_index)[offset]

    def _read_scalar_block(self, key: str, block_index: RunIndex) -> NDArray[Any]:
        path = self.path / self.schema.get_scalar_file(key, block_index)
        return read_chunk(path, self.schema.scalars[key].data_type).reshape(self.schema.block_shape)

    def _explain_missing_fit(self, index: RunIndex) -> str:
        run, status = describe_run(self.schema, index), self.read_scalar("status")[index]
        if status == "pending":
            return f"The run {run} has not been made yet. Run its workflow to the end."
        if status == "failed":
            return f"The run {run} failed: {self.read_scalar('message')[index]}"
        if self.read_scalar("kept")[index] or self.workflow.get("keep", "all") == "all":
            return f"The density of the run {run} is lost or damaged in {self.path}. {REPAIR_HINT}"
        return (
            f"The density of the run {run} was not kept, because the workflow says "
            f"`keep: {self.workflow['keep']}`. Use `keep: all`, or ff.fit with its settings."
        )


def build_run_table(schema: StoreSchema, scalars: dict[str, NDArray[Any]]) -> "pd.DataFrame":
    """Return a row for each run, numbered from 0, with its dimensions and `scalars`."""
    import pandas as pd

    positions = np.indices(schema.shape).reshape(len(schema.shape), -1)
    coordinates = zip(schema.get_coordinates().items(), positions, strict=True)
    columns = {dim: labels[position] for (dim, labels), position in coordinates}
    return pd.DataFrame(columns | {key: values.ravel() for key, values in scalars.items()})


def describe_run(schema: StoreSchema, index: RunIndex) -> str:
    """Name a run in the user's terms, as in `EWR (prior.length=0.1)`."""
    swept = zip(schema.sweep.items(), index[1:], strict=True)
    settings = ", ".join(f"{setting}={values[position]}" for (setting, values), position in swept)
    return schema.datasets[index[0]] + (f" ({settings})" if settings else "")


def _parse_schema(text: str, format_version: int) -> StoreSchema:
    layout = json.loads(text)
    schema = StoreSchema.model_validate(migrate_layout(layout) if format_version == 1 else layout)
    if max(prod(schema.shape), prod(schema.block_shape)) > MAX_RUNS:
        raise ValueError(f"The schema has more than {MAX_RUNS:,} runs.")
    return schema

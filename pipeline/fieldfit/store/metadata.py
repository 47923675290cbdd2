"""A store's zarr metadata and coordinates, built from its schema and published in one step.

The documents follow the zarr version 3 specification, and the attributes the CF conventions.
"""

import json
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fieldfit.atomic import replace_files
from fieldfit.store.chunks import (
    BARE_KEYS,
    COMPRESSION_LEVEL,
    METADATA_FILE,
    NESTED_KEYS,
    PREFIXED_KEYS,
    ChecksumError,
    DataType,
    KeyEncoding,
    encode_chunk,
    read_chunk,
)
from fieldfit.store.labels import to_labels
from fieldfit.store.schema import FORMAT_VERSION, StoreSchema
from fieldfit.store.variables import DETAILS, FILL_VALUES, View

BACKUP_ARRAY = f"{DETAILS}/attributes"
"""A checksummed copy of the root's attributes, from which a lost root is restored."""
REQUIRED_ATTRIBUTES = {"format_version", "package_version", "workflow", "layout"}
COORDINATE_CHUNK_SIZE = 4096
LABEL_KEYS = {"f": BARE_KEYS, "O": NESTED_KEYS}
"""An extension can turn integer labels into floats, or numbers into text. Each dtype has its own
file names, so that the old labels stay readable until the new metadata is published."""
LABEL_TYPES: dict[str, DataType] = {"f": "float64", "O": "str", "i": "int64", "b": "bool"}
DATE_ATTRIBUTES = {"units": "microseconds since 1970-01-01", "calendar": "proleptic_gregorian"}
MICROSECONDS_PER_DAY = 86_400e6


def publish_metadata(path: Path, schema: StoreSchema, attributes: Mapping[str, str]) -> None:
    """Write the files that describe the store at `path`, where they differ from those there.

    Readers take everything from the consolidated metadata at the root, which is written last.
    So a store is extended all at once or not at all.
    """
    files = _MetadataBuilder(schema).build_files(attributes)
    changed = {
        path / name: content
        for name, content in files.items()
        if not ((path / name).exists() and (path / name).read_bytes() == content)
    }
    root = path / METADATA_FILE
    replace_files({file: content for file, content in changed.items() if file != root})
    replace_files({root: changed[root]} if root in changed else {})


def read_attributes(path: Path) -> dict[str, Any] | None:
    """Return the attributes of a store of any format, or None if `path` has none to be read."""
    try:
        try:
            attributes = json.loads((path / METADATA_FILE).read_bytes())["attributes"]
        except FileNotFoundError, ValueError:
            backup = read_chunk(path / BACKUP_ARRAY / PREFIXED_KEYS.format_key([0]), "str")
            attributes = json.loads(backup[0])
        return dict(attributes) if attributes.keys() >= REQUIRED_ATTRIBUTES else None
    except OSError, ValueError, LookupError, TypeError, AttributeError, ChecksumError:
        return None


def read_token(path: Path) -> str | None:
    """Return `StoreSchema.token` of the store at `path`, without reading its large root."""
    try:
        return str(json.loads((path / DETAILS / METADATA_FILE).read_bytes())["attributes"]["token"])
    except OSError, ValueError, LookupError, TypeError:
        return None


class _MetadataBuilder:
    """Collects the metadata of each zarr node, and the chunks of the coordinates."""

    def __init__(self, schema: StoreSchema) -> None:
        self.schema = schema
        self.nodes = {DETAILS: _describe_group({"token": schema.token})}
        self.files: dict[str, bytes] = {}
        self.sizes = dict(zip(schema.run_dims, schema.shape, strict=True))

    def build_files(self, extra_attributes: Mapping[str, str]) -> dict[str, bytes]:
        schema = self.schema
        self._add_run_coordinates()
        self._add_axes()
        for key, scalar in schema.scalars.items():
            keys, dims = schema.get_scalar_keys(key), schema.run_dims
            self._add_array(scalar.path, dims, schema.block_shape, scalar.data_type, keys, {})
            if isinstance(scalar.fill_value, str):
                self.nodes[scalar.path]["fill_value"] = scalar.fill_value
        for view in schema.views:
            self._add_view(view)
        coordinate_names = [coordinate.name for coordinate in schema.dataset_coordinates.values()]
        attributes = {
            "format_version": FORMAT_VERSION,
            "package_version": version("fieldfit"),
            **extra_attributes,
            "layout": schema.model_dump_json(),
            "coordinates": _format_coordinates([*coordinate_names, *schema.axis_bounds.values()]),
        }
        backup = np.array([json.dumps(attributes)], object)
        self._add_values(BACKUP_ARRAY, (BACKUP_ARRAY,), backup, PREFIXED_KEYS, {})
        for name, node in self.nodes.items():
            self.files[f"{name}/{METADATA_FILE}"] = json.dumps(node).encode()
        consolidated = {"kind": "inline", "must_understand": False, "metadata": self.nodes}
        root = _describe_group(attributes) | {"consolidated_metadata": consolidated}
        return self.files | {METADATA_FILE: json.dumps(root).encode()}

    def _add_run_coordinates(self) -> None:
        schema = self.schema
        settings = {dim: {"setting": setting} for setting, dim in schema.dims.items()}
        for dim, labels in schema.get_coordinates().items():
            self._add_labels(dim, dim, labels, settings.get(dim, {}))
        for column, coordinate in schema.dataset_coordinates.items():
            is_text = any(isinstance(value, str) for value in coordinate.values.values())
            missing = "" if is_text else np.nan
            labels = to_labels(coordinate.values.get(name, missing) for name in schema.datasets)
            self._add_labels(coordinate.name, "dataset", labels, self._describe_column(column))

    def _add_axes(self) -> None:
        schema = self.schema
        for dim, axis in schema.axes.items():
            assert schema.bounds_dim
            bounds: NDArray[Any] = np.c_[axis.edges[:-1], axis.edges[1:]]
            centres: NDArray[Any] = bounds.mean(axis=1)
            attributes = self._describe_column(axis.column) | {"bounds": schema.axis_bounds[dim]}
            if axis.is_date:
                attributes |= DATE_ATTRIBUTES
                centres, bounds = map(_to_microseconds, (centres, bounds))
            self._add_values(dim, (dim,), centres, schema.grid_keys, attributes)
            bounds_dims = (dim, schema.bounds_dim)
            self._add_values(schema.axis_bounds[dim], bounds_dims, bounds, schema.grid_keys, {})

    def _add_view(self, view: View) -> None:
        run_dims, keys = self.schema.run_dims, self.schema.grid_keys
        cell_shape = tuple(self.sizes[dim] for dim in view.dims)
        attributes: dict[str, Any] = {"x": view.x_dims, "y": view.y_dims}
        y_units = [self._get_units(dim) for dim in view.y_dims]
        if all(y_units):
            attributes["units"] = "1/" + "/".join(f"({units})" for units in y_units)
        for name in view.arrays.values():
            chunk_shape = view.block_shape + cell_shape
            self._add_array(name, run_dims + view.dims, chunk_shape, "float64", keys, attributes)
        if atoms := view.atoms:
            self.sizes[atoms.dim] = atoms.count
            y_axis = self.schema.axes[view.y_dims[0]]
            attributes = self._describe_column(y_axis.column)
            if y_axis.is_date:
                attributes |= DATE_ATTRIBUTES | {"units": "days since 1970-01-01"}
            dims, chunk_shape = (*run_dims, atoms.dim), (*atoms.block_shape, 1)
            self._add_array(atoms.value, dims, chunk_shape, "float64", keys, attributes)
            dims = (*run_dims, *view.x_dims, atoms.dim)
            chunk_shape = (*atoms.block_shape, *cell_shape[: len(view.x)], 1)
            self._add_array(atoms.mass, dims, chunk_shape, "float64", keys, {"units": "1"})

    def _describe_column(self, column: str) -> dict[str, Any]:
        attributes = {"column": column, **self.schema.column_attributes.get(column, {})}
        if "since" in attributes.get("units", ""):  # xarray would decode these numbers as dates
            attributes["source_units"] = attributes.pop("units")
        return attributes

    def _get_units(self, dim: str) -> str | None:
        axis = self.schema.axes[dim]
        return "day" if axis.is_date else self._describe_column(axis.column).get("units")

    def _add_labels(
        self, name: str, dim: str, labels: NDArray[Any], attributes: Mapping[str, Any]
    ) -> None:
        keys = LABEL_KEYS.get(labels.dtype.kind, PREFIXED_KEYS)
        self._add_values(name, (dim,), labels, keys, attributes)

    def _add_values(
        self,
        name: str,
        dims: tuple[str, ...],
        values: NDArray[Any],
        keys: KeyEncoding,
        attributes: Mapping[str, Any],
    ) -> None:
        """Add an array together with its chunks, which divide its first dimension."""
        self.sizes.update(zip(dims, values.shape, strict=True))
        data_type = LABEL_TYPES[values.dtype.kind]
        chunk_shape = (COORDINATE_CHUNK_SIZE, *values.shape[1:])
        self._add_array(name, dims, chunk_shape, data_type, keys, attributes)
        for position, start in enumerate(range(0, len(values), COORDINATE_CHUNK_SIZE)):
            part = values[start : start + COORDINATE_CHUNK_SIZE]
            chunk = np.full(chunk_shape, FILL_VALUES[data_type], values.dtype)
            chunk[: len(part)] = part
            key = keys.format_key([position] + [0] * (values.ndim - 1))
            self.files[f"{name}/{key}"] = encode_chunk(chunk)

    def _add_array(
        self,
        name: str,
        dims: tuple[str, ...],
        chunk_shape: tuple[int, ...],
        data_type: DataType,
        keys: KeyEncoding,
        attributes: Mapping[str, Any],
    ) -> None:
        serializer = (
            _describe_extension("vlen-utf8")
            if data_type == "str"
            else _describe_extension("bytes", endian="little")
        )
        compressor = _describe_extension("zstd", level=COMPRESSION_LEVEL, checksum=False)
        self.nodes[name] = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": [self.sizes[dim] for dim in dims],
            "dimension_names": dims,
            "data_type": "string" if data_type == "str" else data_type,
            "fill_value": "NaN" if data_type == "float64" else FILL_VALUES[data_type],
            "chunk_grid": _describe_extension("regular", chunk_shape=chunk_shape),
            "chunk_key_encoding": _describe_extension(keys.name, separator=keys.separator),
            "codecs": [serializer, compressor, {"name": "crc32c"}],
            "attributes": attributes,
        }


def _describe_group(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def _describe_extension(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


def _format_coordinates(names: list[str]) -> str:
    """Return CF's `coordinates` attribute. A name with white space stays a data variable."""
    return " ".join(name for name in names if name.split() == [name])


def _to_microseconds(days: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.round(days * MICROSECONDS_PER_DAY).astype(np.int64)

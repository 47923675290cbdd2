"""xarray objects, and NetCDF, HDF5 and zarr files, whose variables broadcast by dimension name."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from fieldfit.errors import InputError
from fieldfit.tables.array_reader import flatten, iter_slices, open_array, open_mapping
from fieldfit.tables.dates import DATE_PARTS
from fieldfit.tables.names import match_names, select_member
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import IN_MEMORY_TITLE, Chunk, ColumnMetadata, TableReader, number_rows

# The values of unwritten elements in NetCDF variables that declare no `_FillValue`.
_FLOAT_FILL = 9.969209968386869e36
_INTEGER_FILLS = {"i2": 1 - 2**15, "i4": 1 - 2**31, "i8": 2 - 2**63}
_INTEGER_FILLS |= {"u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_MAX_COPIED_FILE_SIZE = 2**22

type _Variable = Any  # an `xr.Variable` of any shape and dtype


class _Field(NamedTuple):
    """A variable, or one `member` of it: a field of a compound type, or a model calendar's part."""

    variable: _Variable
    member: str | None = None
    is_coordinate: bool = False


def open_xarray(table: Any) -> TableReader:
    """Open a Dataset, a DataArray, or a mapping from names to DataArrays."""
    if isinstance(table, xr.DataArray):
        name = "y" if table.name is None else str(table.name)
        if name in table.coords and table.name is None:
            raise InputError("The DataArray has no name. Give it one, with `.rename(NAME)`.")
        dataset = table.coords.to_dataset() if name in table.coords else table.to_dataset(name=name)
        return replace(open_xarray(dataset), default_columns=(name,))
    if not isinstance(table, xr.Dataset):
        try:
            arrays = xr.align(*table.values(), join="exact", copy=False)
        except ValueError as error:
            raise InputError(f"The DataArrays are not aligned: {error}") from None
        table = xr.Dataset({key: array.variable for key, array in zip(table, arrays, strict=True)})
    return _open_fields(_list_fields(table), None)


def open_netcdf(
    path: Path, requested: Sequence[str], options: ReadOptions, stack: ExitStack, is_classic: bool
) -> TableReader:
    """Open a NetCDF or HDF5 file, which `stack` closes."""
    if is_classic:
        _check_not_truncated(path)
    groups = xr.open_groups(path, engine="netcdf4", decode_times=False, cache=False)
    for dataset in groups.values():
        stack.callback(dataset.close)
    return _open_groups(path, groups, requested, options)


def open_zarr(path: Path, requested: Sequence[str], options: ReadOptions) -> TableReader:
    """Open a zarr store. Arrays without dimension names are loaded whole, as in a mapping."""
    import zarr

    node = zarr.open(path, mode="r", path=options.path)
    if isinstance(node, zarr.Array):
        return open_array(node, requested, path)
    arrays = {k: v for k, v in node.members(max_depth=None) if isinstance(v, zarr.Array)}
    if not all(
        getattr(array.metadata, "dimension_names", None) or "_ARRAY_DIMENSIONS" in array.attrs
        for array in arrays.values()
        if array.ndim
    ):
        return open_mapping(arrays, path=path)
    groups = xr.open_groups(path, engine="zarr", decode_times=False, consolidated=False)
    return _open_groups(path, groups, requested, options)


def _check_not_truncated(path: Path) -> None:
    """Raise an error if a classic file ends early, where the NetCDF library would read zeros."""
    import netCDF4

    # Reading past the end of a buffer is an error, which the library also makes while it parses
    # the header of a small file. Such a file is padded with bytes that differ from those zeros.
    is_small = path.stat().st_size < _MAX_COPIED_FILE_SIZE
    content: Any = path.read_bytes() + b"\x01" * 2**16 if is_small else np.memmap(path, mode="r")
    with netCDF4.Dataset(path) as file, netCDF4.Dataset("copy", memory=content) as copy:
        for dataset in (file, copy):
            dataset.set_auto_maskandscale(False)
        for name, variable in file.variables.items():
            last = (-1,) * variable.ndim
            if variable.size and variable[last].tobytes() != copy[name][last].tobytes():
                raise EOFError(f"the file ends before variable {name!r} does")


def _open_groups(
    path: Path, groups: Mapping[str, xr.Dataset], requested: Sequence[str], options: ReadOptions
) -> TableReader:
    """Open one group with its ancestors, or all groups with names such as `group/variable`."""
    fields: dict[str, dict[str, _Field]] = {}
    inherited: dict[str, dict[str, _Field]] = {}
    for group, dataset in sorted(groups.items()):
        outer = inherited.get(str(PurePosixPath(group).parent), {})
        # A dimension without a coordinate of its own has that of an ancestor.
        own = _list_fields(dataset).items()
        fields[group] = {k: v for k, v in own if k not in outer or k in dataset.variables}
        inherited[group] = outer | fields[group]
    is_in_root = len(groups) == 1 or match_names(fields["/"], requested).keys() == set(requested)
    if options.path is not None or is_in_root:
        group = select_member(str(path), fields, (), "/" + (options.path or "").strip("/"))
        return _open_fields(inherited[group], path)
    counts = Counter(name for members in fields.values() for name in members)
    visible: dict[str, _Field] = {}
    used_groups = []
    for group, members in fields.items():
        prefixes = ["/"] if group == "/" else [f"{group}/", f"{group[1:]}/"]
        named = {prefix + name: field for name, field in members.items() for prefix in prefixes}
        named |= {name: field for name, field in members.items() if counts[name] == 1}
        visible |= named
        used_groups += [groups[group]] if match_names(named, requested) else []
    xr.align(*used_groups, join="exact", copy=False)  # equal dimension names mean the same rows
    hint = " Set read.path to read one group."
    reader = _open_fields(visible, path)
    hidden = {name for name in visible if "/" in name or name in reader.hidden_names}
    return replace(reader, missing_column_hint=hint, hidden_names=hidden)


def _list_fields(dataset: xr.Dataset) -> dict[str, _Field]:
    fields: dict[str, _Field] = {}
    for key in dict.fromkeys([*dataset.dims, *dataset.variables]):
        variable: _Variable = dataset[key].variable
        if variable.dtype.names:
            fields |= {member: _Field(variable, member) for member in variable.dtype.names}
            continue
        is_coordinate = key in dataset.coords and key not in dataset.dims
        fields[str(key)] = _Field(variable, is_coordinate=is_coordinate)
        calendar = variable.attrs.get("calendar", "standard")
        if variable.dtype == object and variable.size:  # decoded by the caller, to cftime objects
            calendar = getattr(variable[(0,) * variable.ndim].values.item(), "calendar", calendar)
        if str(calendar).lower() not in _REAL_CALENDARS:
            for part in DATE_PARTS.keys() - {"date", "time"}:
                fields[f"{key}.{part}"] = _Field(variable, part)
    return fields


def _open_fields(fields: Mapping[str, _Field], path: Path | None) -> TableReader:
    columns = list(fields.values())
    # Rows are in the storage order of the largest variable.
    by_size = sorted((field.variable for field in columns), key=lambda variable: -variable.size)
    dim_order = [dim for variable in by_size for dim in variable.dims]

    def iter_chunks(indices: Sequence[int]) -> Iterator[Chunk]:
        selected = [columns[index] for index in indices]
        sizes = {dim: size for field in selected for dim, size in field.variable.sizes.items()}
        dims = sorted(sizes, key=dim_order.index)
        for slices, row_offset in iter_slices(tuple(map(sizes.__getitem__, dims)), bool(path)):
            indexers: dict[Any, slice] = dict(zip(dims, slices, strict=True))
            shape = tuple(len(range(sizes[dim])[indexers[dim]]) for dim in dims)
            cells = []
            for variable, member, _ in selected:
                block = variable.isel(indexers, missing_dims="ignore").load().set_dims(dims)
                cells.append(flatten(_decode(block, member, variable, bool(path)), shape))
            yield Chunk(cells, number_rows(row_offset))

    metadata = {
        name: ColumnMetadata(
            None if path and _is_encoded_time(variable) else _get_text(variable, "units"),
            _get_text(variable, "long_name"),
        )
        for name, (variable, member, _) in fields.items()
        if member is None
    }
    return TableReader(
        str(path or IN_MEMORY_TITLE),
        list(fields),
        iter_chunks,
        metadata=metadata,
        hidden_names={k for k, v in fields.items() if v.member and not v.variable.dtype.names},
        coordinate_dtypes={
            k: v.variable.dtype
            for k, v in fields.items()
            if v.is_coordinate and not _is_encoded_time(v.variable)
        },
        get_sizes=lambda index: columns[index].variable.sizes,
    )


def _get_text(variable: _Variable, attribute: str) -> str | None:
    return str(variable.attrs.get(attribute, "")) or None


def _is_encoded_time(variable: _Variable) -> bool:
    """Return whether `variable` counts time since a date. Months and years have no fixed length."""
    match = re.match(r"(?i)(?!month|year)\w+ since +(\d+)-", _get_text(variable, "units") or "")
    calendar = str(variable.attrs.get("calendar", "standard")).lower()
    return bool(
        match and (int(match[1]) or calendar not in _REAL_CALENDARS)
    )  # these have no year 0


def _decode(block: _Variable, member: str | None, variable: _Variable, is_file: bool) -> np.ndarray:
    """Return the values of a `block` of `variable`, masked where invalid, with times as dates."""
    values = block.values
    if values.dtype.names:
        return np.asarray(values[member])
    is_invalid = np.zeros(values.shape, bool)
    if values.dtype.kind in "iuf":
        is_invalid = _find_invalid(values, variable)
    if member is None and not (is_file and _is_encoded_time(variable)):
        return np.ma.array(values, mask=is_invalid) if is_invalid.any() else values
    is_invalid |= values != values
    attributes = {k: v for k, v in variable.attrs.items() if k in ("units", "calendar")}
    times = xr.Dataset({"time": ("row", values[~is_invalid], attributes)})
    dates = xr.decode_cf(times, decode_times=xr.coders.CFDatetimeCoder(time_unit="us"))["time"]
    decoded = (getattr(dates.dt, member) if member and dates.size else dates).values
    result = np.ma.masked_all(values.shape, decoded.dtype)
    result[~is_invalid] = decoded
    return result


def _find_invalid(values: np.ndarray, variable: _Variable) -> np.ndarray:
    """Return which `values` are default fills or outside the valid range, which xarray ignores."""
    encoding, attributes = variable.encoding, variable.attrs
    stored_dtype = np.dtype(encoding.get("dtype", values.dtype))
    stored = values
    if "scale_factor" in encoding or "add_offset" in encoding:
        scale, offset = encoding.get("scale_factor", 1), encoding.get("add_offset", 0)
        stored = (values - np.float64(offset)) / scale
        stored = stored.round() if stored_dtype.kind in "iu" else stored.astype(stored_dtype)
    is_invalid = np.zeros(values.shape, bool)
    # Plain HDF5 has no dimension names and no default fill.
    is_netcdf = "source" in encoding and "phony_dim" not in str(variable.dims)
    if stored_dtype.kind == "f" and stored_dtype.itemsize >= 4:
        # Unpacking rounds, so the comparison has a tolerance.
        is_invalid |= (stored > _FLOAT_FILL * 0.999999) & (stored < _FLOAT_FILL * 1.000001)
    elif is_netcdf and encoding.get("_FillValue") is None:
        is_invalid |= stored == _INTEGER_FILLS.get(stored_dtype.str[1:], np.nan)
    if "dtype" not in encoding:  # arithmetic keeps the attributes, which then no longer apply
        return is_invalid
    is_unsigned = str(encoding.get("_Unsigned")).lower() == "true"
    limits = attributes.get("valid_range", [attributes.get(k) for k in ("valid_min", "valid_max")])
    for limit, is_beyond in zip(map(np.asarray, limits), (np.less, np.greater), strict=False):
        if limit.dtype.kind == "f":  # in a packed integer variable, a limit of unpacked values
            compared = stored if stored_dtype.kind == "f" else values
            is_invalid |= is_beyond(compared, limit.item())
        elif limit.dtype.kind in "iu":
            limit = limit.view(f"u{limit.itemsize}") if is_unsigned else limit
            is_invalid |= is_beyond(stored, limit)
    return is_invalid

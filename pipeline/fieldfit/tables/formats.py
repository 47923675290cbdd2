"""Choosing the reader for a file or an object. Each reader's library is imported on first use."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from fieldfit.errors import InputError, suggest_name
from fieldfit.tables import array_reader
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import Table, TableReader
from fieldfit.tables.streams import iter_text_blocks, open_decompressed

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BINARY_SUFFIXES = (".parquet", ".feather", ".nc", ".h5", ".hdf5", ".fits", ".npy", ".npz")
_EXTRA_BY_MODULE = {"astropy": "astropy", "python_calamine": "excel"}


@contextmanager
def open_table(
    table: Table, requested: Sequence[str], options: ReadOptions
) -> Iterator[TableReader]:
    """Open `table`, and report a file that fails, then or later, as an `InputError`."""
    if not isinstance(table, str | os.PathLike):
        yield _open_object(table, requested)
        return
    path = Path(table).expanduser()
    try:
        with ExitStack() as stack:
            if path.is_dir():
                yield _open_directory(path, requested, options)
            else:
                yield _open_file(path, requested, options, stack)
    except InputError, MemoryError:
        raise
    except FileNotFoundError:
        siblings = sorted(os.listdir(path.parent)) if path.parent.is_dir() else []  # noqa: PTH208
        advice = suggest_name(path.name, siblings) if siblings else "Check the path."
        raise InputError(f"There is no file {path}. {advice}") from None
    except ImportError as error:
        if not (extra := _EXTRA_BY_MODULE.get(module := str(error.name).partition(".")[0])):
            raise
        raise InputError(f"{path} needs {module}. Install 'fieldfit[{extra}]'.") from None
    except Exception as error:  # the libraries' errors for corrupt files share no base class
        raise InputError(
            f"{path} cannot be read: {error}. Check that it is a complete, readable file of "
            "numbers, dates and text."
        ) from error


def _open_directory(path: Path, requested: Sequence[str], options: ReadOptions) -> TableReader:
    if any((path / name).exists() for name in ("zarr.json", ".zgroup", ".zarray")):
        from fieldfit.tables.xarray_reader import open_zarr

        return open_zarr(path, requested, options)
    from fieldfit.tables.arrow_reader import open_parquet

    return open_parquet(path)


def _open_file(
    path: Path, requested: Sequence[str], options: ReadOptions, stack: ExitStack
) -> TableReader:
    """Open a file by its signature. Only formats that are zip archives need their suffix."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Save the data as a regular file.")
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        signature = file.read(8)
    if signature.startswith(b"PAR1") and not signature[4:5].decode("latin-1").isprintable():
        from fieldfit.tables.arrow_reader import open_parquet

        return open_parquet(path)
    if signature.startswith(b"ARROW1\0"):
        from fieldfit.tables.arrow_reader import open_feather

        return open_feather(path)
    if signature.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")):
        from fieldfit.tables.xarray_reader import open_netcdf

        return open_netcdf(path, requested, options, stack, is_classic=signature.startswith(b"CDF"))
    is_zip = signature.startswith(b"PK\x03\x04")
    if signature.startswith(b"\x93NUMPY") or (is_zip and suffix == ".npz"):
        return array_reader.open_numpy_file(path, requested, stack)
    if signature.startswith(b"\xd0\xcf\x11\xe0") or (is_zip and suffix in _WORKBOOK_SUFFIXES):
        from fieldfit.tables.workbook_reader import open_workbook

        return open_workbook(path, requested, options)

    with open_decompressed(path, options) as stream:
        signature = stream.read(16)
    if signature.startswith((b"SIMPLE  =", b"# %ECSV")):
        from fieldfit.tables.astropy_reader import open_ecsv, open_fits

        return open_ecsv(path) if b"ECSV" in signature else open_fits(path, requested, options)
    if suffix in _BINARY_SUFFIXES:
        raise InputError(f"{path} is not the {suffix} file that its name says. Save it again.")
    blocks = stack.enter_context(closing(iter_text_blocks(path, options)))
    if b"".join(signature.split()).lstrip(b"\xef\xbb\xbf[").startswith(b'{"'):
        from fieldfit.tables.arrow_reader import open_json_lines

        return open_json_lines(str(path), blocks)
    from fieldfit.tables.text_reader import open_text

    return open_text(str(path), blocks, requested, options)


def _open_object(table: Table, requested: Sequence[str]) -> TableReader:
    # An object cannot come from a library that has not been imported.
    pandas, xarray = sys.modules.get("pandas"), sys.modules.get("xarray")
    is_mapping = isinstance(table, Mapping)
    if xarray and (
        isinstance(table, xarray.Dataset | xarray.DataArray)
        or (is_mapping and table and all(isinstance(table[key], xarray.DataArray) for key in table))
    ):
        from fieldfit.tables.xarray_reader import open_xarray

        return open_xarray(table)
    if is_mapping:
        return array_reader.open_mapping(table, requested)
    if pandas and isinstance(table, pandas.DataFrame | pandas.Series):
        return array_reader.open_pandas(table)
    if hasattr(table, "colnames"):
        return array_reader.open_astropy_table(table)
    if hasattr(table, "collect_schema") or (
        hasattr(table, "__arrow_c_stream__") and hasattr(table, "schema")
    ):
        from fieldfit.tables.arrow_reader import open_arrow

        return open_arrow(table)
    return array_reader.open_array(table, requested)

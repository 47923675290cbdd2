"""FITS and ECSV files, through Astropy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from astropy.io import fits
from astropy.table import Table

from fieldfit.tables.array_reader import open_array, open_astropy_table
from fieldfit.tables.names import select_member
from fieldfit.tables.options import ReadOptions
from fieldfit.tables.reader import TableReader


def open_ecsv(path: Path) -> TableReader:
    """Open an ECSV file, which is loaded whole."""
    return open_astropy_table(Table.read(path, format="ascii.ecsv"), path)


def open_fits(path: Path, requested: Sequence[str], options: ReadOptions) -> TableReader:
    """Open the table or image that `options.path` names or numbers, or that has the columns."""
    with fits.open(path) as file:
        names = [hdu.name for hdu in file]
        hdus = {
            hdu.name if hdu.name and names.count(hdu.name) == 1 else str(index): hdu
            for index, hdu in enumerate(file)
            if hdu.header.get("NAXIS")
        }
        columns = {
            key: ["y", "y0", "y1", "counts"] if hdu.is_image else hdu.columns.names
            for key, hdu in hdus.items()
        }
        if options.path and options.path.isdecimal():
            hdu = file[int(options.path)]
        else:
            name = options.path and options.path.upper()
            hdu = hdus[select_member(str(path), columns, requested, name)]
        if not hdu.is_image:
            return open_astropy_table(Table.read(hdu, unit_parse_strict="silent"), path)
        # Astropy leaves BLANK in place in an unsigned image.
        blank = hdu.header.get("BLANK", np.nan) + hdu.header.get("BZERO", 0)
        image = hdu.data.squeeze()
        image = np.ma.masked_equal(image, blank) if image.dtype.kind == "u" else image
        return open_array(image, requested, path)

"""The `read` setting: how to read a file where that is ambiguous."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeInt, field_validator


def _wrap_scalar(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


class ReadOptions(BaseModel):
    """How to read a file. An option that is None is determined from the file.

    Parameters
    ----------
    delimiter
        One character between cells. A space stands for any run of spaces and tabs.
    decimal
        The decimal mark.
    encoding
        The name of a Python codec.
    header_line
        The line of the column names, from 1, or 0 for no header.
    names
        The names of all columns, which replace those of the header.
    footer_lines
        The number of lines to skip at the end, not counting trailing empty lines.
    comment
        The prefix of a comment, or "" for no comments.
    missing
        Further tokens or numeric codes that mean a missing value.
    date_format
        The format of dates, as for `datetime.strptime`.
    path
        A sheet, FITS extension, zip member, or HDF5, NetCDF or zarr group.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True
    )

    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    header_line: NonNegativeInt | None = None
    names: Annotated[tuple[str, ...] | None, BeforeValidator(_wrap_scalar)] = None
    footer_lines: NonNegativeInt | None = None
    comment: str | None = None
    missing: Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar)] = ()
    date_format: str | None = None
    path: str | None = None

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, delimiter: str | None) -> str | None:
        delimiter = "\t" if delimiter == r"\t" else delimiter
        if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n'):
            raise ValueError("must be one ASCII character other than a quote or a line break")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, encoding: str | None) -> str | None:
        try:
            "".encode("ascii" if encoding is None else encoding)
        except LookupError:
            raise ValueError("must name a text encoding, such as 'utf-8' or 'cp1251'") from None
        return encoding


class TableOptions(ReadOptions):
    """`read`, with the settings that select rows and add columns."""

    where: str | None = None
    derive: tuple[tuple[str, str], ...] = ()
    """Names and SQL expressions, in order."""
    is_query: bool = False
    """Whether the table may hold a derived column itself, in place of what that is made from."""

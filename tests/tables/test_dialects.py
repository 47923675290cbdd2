"""Tables in random dialects, with random preambles and footers, are read exactly or refused."""

import random
from typing import NamedTuple

import pytest

from fieldfit.errors import InputError
from fieldfit.tables import ReadOptions, read_columns, streams

NAMES = ["time", "speed", "angle", "depth", "load", "Pressure"]
UNITS = ["s", "m/s", "deg", "kg", "°C", "hPa"]
LABELS = ["EWR", "007x", "Zürich", "New York", "a,b", 'say "hi"', "x;y", "A#1"]
TITLES = [
    "Station report",
    "Exported: 1 May 2020, 10:00",
    "{name} in metres",
    "{name} = 12.5",
    "Rows{delimiter}12",
    "Variable{delimiter}{name}",
    "",
]
COMMENTS = [*TITLES, "{name} measured daily", "{name} sensor", "created by logger 7", "-" * 20]
FOOTERS = ["End of data", "Source: survey 2020, table 4", "{name}: see the manual", "Total{rest}"]
FOOTERS += ["Mean{rest}"]


class RandomTable(NamedTuple):
    content: bytes
    columns: dict[str, list[float]]
    options: ReadOptions  # which leave nothing to infer
    is_plain: bool  # no footer, no column name in the preamble, no units under a comment


def make_table(rng):
    delimiter = rng.choice([",", ";", "\t", "|", " "])
    decimal = rng.choice("." if delimiter == "," else "..,")
    names = rng.sample(NAMES, rng.randint(1, 5))
    row_count = rng.choice([2, 3, 8, 60])
    columns = {}
    for name in names:
        digits = rng.choice([None, 1, 2, 4])
        columns[name] = [round(rng.uniform(-50, 900), digits) for _ in range(row_count)]
    cells = [[str(value).replace(".", decimal) for value in column] for column in columns.values()]
    units = rng.sample(UNITS, len(names)) if len(names) > 1 and rng.random() < 0.2 else None
    if rng.random() < 0.4:
        index = rng.randint(0, len(names))
        cells.insert(index, rng.choices(LABELS, k=row_count))
        names.insert(index, "site")
        units = units and [*units[:index], "name", *units[index:]]
    quote_all, padding = rng.random() < 0.15, rng.choice([0, 0, 10])

    def join_cells(row):
        row = [
            '"{}"'.format(cell.replace('"', '""'))
            if quote_all or delimiter in cell or '"' in cell
            else cell
            for cell in row
        ]
        return delimiter.join(cell.rjust(padding * (delimiter == " ")) for cell in row)

    def sample_lines(templates, counts):
        rest = f"{delimiter}12" * (len(names) - 1)
        return [
            template.format(name=rng.choice(NAMES), delimiter=delimiter, rest=rest)
            for template in rng.sample(templates, rng.choice(counts))
        ]

    mark = rng.choice("##%")
    is_commented = rng.random() < 0.5
    preamble = sample_lines(COMMENTS if is_commented else TITLES, [0, 1, 2, 4])
    preamble = [f"{mark} {line}" if is_commented else line for line in preamble]
    header = f"{mark} " * (is_commented and rng.random() < 0.6) + join_cells(names)
    rows = [join_cells(row) for row in zip(*cells, strict=True)]
    if rng.random() < 0.3:
        rows.insert(rng.randint(1, len(rows)), rng.choice(["", "# recalibrated at 10:30"]))
    footer = sample_lines(FOOTERS, [0, 0, 0, 1, 2])
    footer = [""] * rng.randint(0, 1) + footer if footer else []
    lines = [*preamble, header, *([join_cells(units)] if units else []), *rows, *footer]
    newline, encoding = rng.choice(["\n", "\r\n"]), rng.choice(["utf-8", "utf-16", "cp1252"])
    options = ReadOptions(
        delimiter=delimiter,
        decimal=decimal,
        encoding=encoding,
        header_line=len(preamble) + 1,
        footer_lines=len(footer),
    )
    is_plain = not footer and not any(name in " ".join(preamble) for name in names)
    is_plain &= not (units and header.startswith(mark))
    content = (newline.join(lines) + newline * rng.randint(0, 2)).encode(encoding)
    return RandomTable(content, columns, options, is_plain)


def check_table(seed, path):
    """Assert that the table of `seed` is read exactly or refused, and return which."""
    rng = random.Random(seed)
    table = make_table(rng)
    path.write_bytes(table.content)
    names = rng.sample(list(table.columns), rng.randint(1, min(2, len(table.columns))))
    expected = {name: table.columns[name] for name in names}

    def read(options):
        return {k: v.tolist() for k, v in read_columns(path, names, options=options).items()}

    assert read(table.options) == expected, seed
    try:
        assert read(None) == expected, seed
    except InputError as error:
        assert "read." in str(error), seed
        assert not table.is_plain, seed
        return False
    return True


@pytest.mark.parametrize(("block_size", "seeds"), [(2**20, range(300)), (50, range(300, 350))])
def test_result_is_exact_or_refused(block_size, seeds, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SIZE", block_size)
    is_read = [check_table(seed, tmp_path / "table.txt") for seed in seeds]
    assert 0.5 < sum(is_read) / len(is_read) < 1

"""Text files as people save them."""

import csv
import gzip
import io
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fieldfit.errors import InputError
from fieldfit.tables import get_default_columns, iter_chunks, read_columns, streams
from reading import read_frame

CLEAN = "speed,angle\n1.5,90\n-2.25,180\n30,270\n"
ROWS = CLEAN.partition("\n")[2]
SPACED = ROWS.replace(",", " ")
SPEED, ANGLE = [1.5, -2.25, 30], [90, 180, 270]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def save(tmp_path):
    def save(content, name="wind.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


SAME_TABLE = {
    "commas": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons, decimal commas": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "tabs, decimal commas": SEMICOLONS.replace(";", "\t"),
    "spaces, decimal commas": SEMICOLONS.replace(";", " "),
    "quoted decimal commas": 'speed,angle\n"1,5",90\n"-2,25",180\n30,270\n',
    "bars": CLEAN.replace(",", "|"),
    "aligned": "  speed  angle\n   1.5      90 \n  -2.25\t180\n  30       270\n",
    "spaces after commas": CLEAN.replace(",", ", "),
    "spaces before quotes": '"speed", "angle"\n"1.5", "90"\n"-2.25", "180"\n"30", "270"\n',
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "doubled line ends": CLEAN.replace("\n", "\r\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "titles": "Wind, as measured\nExported: 1 May, 2020\n\n" + CLEAN,
    "padded title": "Wind,\n,\n" + CLEAN,
    "title that is a name": "speed\n" + CLEAN,
    "details above": "Station,Newark\nRows,3\n\n" + CLEAN,
    "long preamble": "Some words on the data\n" * 200 + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "units": "speed,angle\nm/s,°\n" + ROWS,
    "empty rows": "\n\nspeed,angle\n\n1.5,90\n  \n-2.25,180\n,\n30,270\n,\n\n",
    "commas end all rows": CLEAN.replace("\n", ",\n"),
    "commas end data rows": "speed,angle\n" + ROWS.replace("\n", ",\n"),
    "a comma ends the header": "speed,angle,\n" + ROWS,
    "case and stray spaces": " SPEED , Angle\n" + ROWS,
    "comments": "# wind, hourly\nspeed,angle\n1.5,90\n#9,9\n-2.25,180\n30,270\n# end",
    "NumPy": "# speed angle\n" + SPACED,
    "NumPy, two lines": "# Wind data\n# speed angle\n" + SPACED,
    "NumPy, commas": "# speed,angle\n" + ROWS,
    "NumPy, commas in the header": "# speed, angle\n" + SPACED,
    "NumPy, commas in the rows": "# speed angle\n" + ROWS,
    "PLUMED": "#! FIELDS speed angle\n#! SET min_angle 0\n# more words\n" + SPACED,
    "PLUMED again": "#! FIELDS speed angle\n 1.5 90\n#! FIELDS speed angle\n -2.25 180\n 30 270",
    "R": '"speed" "angle"\n"1" 1.5 90\n"2" -2.25 180\n"3" 30 270\n',
    "pandas, as printed": "   speed  angle\n0   1.50     90\n1  -2.25    180\n2  30.00    270",
    "pandas": ",speed,angle\n0,1.5,90\n1,-2.25,180\n2,30,270\n",
    "line breaks in quotes": 'speed,note,angle\n1.5,"a\nb",90\n-2.25,"c, ""d""",180\n30,5" x,270\n',
}


@pytest.mark.parametrize("content", SAME_TABLE.values(), ids=SAME_TABLE)
def test_layout_does_not_change_values(content, save):
    columns = read_columns(save(content), ["speed", "angle"])
    assert_array_equal(columns["speed"], SPEED)
    assert_array_equal(columns["angle"], ANGLE)
    assert_array_equal(read_columns(save(content), ["speed"])["speed"], SPEED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_encodings(encoding, pack, save):
    path = save(pack("T (°C),place\n1.5,Zürich\n2.5,São–Paulo €\n".encode(encoding)))
    columns = read_columns(path, ["T (°C)"], ["place"])
    assert_array_equal(columns["T (°C)"], [1.5, 2.5])
    assert_array_equal(columns["place"], ["Zürich", "São–Paulo €"])


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("before", [2**16 - 1, 100_001])
def test_first_accent_far_into_the_file(encoding, before, save):
    content = "place,v\n" + "abc,1\n" * 10_000
    content += "\n" * (before - len(content)) + "Évry,2\n"
    assert read_columns(save(content.encode(encoding)), [], ["place"])["place"][-1] == "Évry"


@pytest.mark.parametrize(
    ("content", "name", "expected"),
    [
        ("1.5\n2.5\n", "y", [1.5, 2.5]),
        ("# some measurements of mine\n1.5\n2.5\n", "y", [1.5, 2.5]),
        ("# speed\n1.5\n2.5\n", "speed", [1.5, 2.5]),
        ("wind speed\n1.5\n2.5\n", "wind speed", [1.5, 2.5]),
        ("speed, m/s\n1.5\n2.5\n", "speed, m/s", [1.5, 2.5]),
        ("Title\nspeed\n1.5\n2.5\n", "speed", [1.5, 2.5]),
        ("speed\n1,5\n2\n3,25\n", "speed", [1.5, 2, 3.25]),
        ('speed\n""\n2\n', "speed", [np.nan, 2]),
        ("t\n2013-01-01 06:00\n2013-01-02 07:00\n", "t.hour", [6, 7]),
        ("1,5\n2,7\n", "y1", [5, 7]),
        ("# my data\n1 5\n2 7\n", "y1", [5, 7]),
        ("1 nan 3\n4 5 6\n7 8 9\n", "y1", [np.nan, 5, 8]),
        ("place,2019,2020\nA,1,2\nB,3,4\n", "2020", [2, 4]),
        ("Na,K\n1,2\n", "Na", [1]),
        ("# of cars,b\n1,2\n3,4\n", "# of cars", [1, 3]),
        ("a,b\n1,\n2,\n", "b", [np.nan, np.nan]),
        ("a,b\n,\nNA,NA\nNA,NA\n1,2\n", "b", [np.nan, np.nan, 2]),
        ("a,b\n#N/A,1\n2,3\n", "b", [1, 3]),
        ("v\n−1.5\n2\n", "v", [-1.5, 2]),
        ("a,b\nx\0,1\n", "b", [1]),
        ("v\n1\n2\n3\n4,5\n", "v", [1, 2, 3, 4.5]),
        ("a\tb\nx|y|z\t0,5\nx|y|z\t1,5\n", "b", [0.5, 1.5]),
        ("a b\tc d\n\t-1,4\n\t1,1\n", "c d", [-1.4, 1.1]),
        ("colour,v\n#ff0000,1\n#00ff00,2\n", "v", [1, 2]),
        ("a,b\n", "b", []),
    ],
)
def test_single_columns_and_unusual_headers(content, name, expected, save):
    assert_array_equal(read_columns(save(content), [name])[name], expected)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("v\n1,5\n2,5\n", ("v",)),
        ("Title\n1.5,2.5\n", ("y0", "y1")),
        ("1\n2\n", ("y",)),
        ("1 2\n3 4\n", ("y0", "y1")),
        ("Title\n\nspeed\n1\n", ("speed",)),
        (CLEAN, None),
    ],
)
def test_default_columns(content, expected, save):
    assert get_default_columns(save(content)) == expected


def test_labels_stay_as_written(save):
    written = ["007", "NA", "7", "7.0", "nan", "A", "#1", "", "true", "1e3"]
    path = save("site,v\n" + "".join(f"{label},1\n" for label in written))
    assert_array_equal(read_columns(path, ["v"], ["site"])["site"], written)


def test_frame_keeps_cells_as_written(save):
    frame = read_frame(save('Title\n\nid;v;v\n007;1,50;NA\n\n"a;""b""";2e0;\n'))
    assert list(frame) == ["id", "v", "v"]
    assert frame.to_numpy().tolist() == [["007", "1,50", "NA"], ['a;"b"', "2e0", ""]]


REFUSALS = {
    "word": ("Title\n\nv,w\n1,2\n\n# note\nabc,3\n", "row 7, column 'v': 'abc' is not a number"),
    "word in the first row": ("v\nabc\n1\n2\n", "row 2, column 'v': 'abc'"),
    "two words in a lone column": ("v\n1\nabout 2\n3\n", "row 3, column 'v': 'about 2'"),
    "words in the first row": ("v,w\n<0.5,<0.5\n1,2\n3,4\n", "row 2, column 'v': '<0.5'"),
    "after a line break": ('v,w\n1,"a\nb"\n2 kg,c\n', "row 4, column 'v': '2 kg'"),
    "spreadsheet error": ("v,w\n1,2\n#DIV/0!,3\n", "row 3, column 'v': '#DIV/0!'"),
    "two decimal marks": ("v;w\n1,5;1\n2.5;1\n3,5;1\n", "row 3, column 'v': '2.5'"),
    "thousands or decimals": ("v;w\n1.234;1\n2.345;1\n", "row 2, column 'v': '1.234' is ambig"),
    "day or month": ("v,w\n01/02/2013,1\n03/04/2013,1\n", "row 2, column 'v': '01/02/2013' is am"),
    "day and month": ("v,w\n13/02/2013,1\n14/02/2013,1\n02/15/2013,1\n", "row 4, column 'v'"),
    "no such day": ("v,w\n2013-02-28,1\n2013-02-30,1\n", "row 3, column 'v': '2013-02-30'"),
    "short row": ("v,w\n1,2\n\n3\n4,5\n", "row 4: expected 2 cells, found 1"),
    "long row": ("v,w\n1,2\n3,4\n5,6,7\n", "row 4: expected 2 cells, found 3"),
    "bare decimal commas": ("v,w\n1,5,2\n3,5,4\n", "row 2: expected 2 cells, found 3"),
    "open quote": ('v,w\n1,a\n2,b\n3,"c\n4,d\n', "row 4: a quote is not closed"),
    "totals": ("w,v\nA,1\nB,2\nTotal,3\n", "row 4: 'Total'"),
    "two files in one": ("v,w\n1,2\nv,w\n3,4\n", "row 3, column 'v': 'v'"),
    "repeated name": ("v,v\n1,2\n", "2 columns that 'v' may mean"),
    "unknown name": ("vv,w\n1,2\n", "no column 'v'. Did you mean 'vv'"),
    "empty": ("", "no table"),
    "binary": (bytes(range(256)) * 4, "not text"),
    "truncated zip": (b"PK\x03\x04....", "cannot be read"),
    "truncated gzip": (gzip.compress(b"v\n1\n2\n")[:-9], "cannot be read"),
}


@pytest.mark.parametrize(("content", "message"), REFUSALS.values(), ids=REFUSALS)
def test_error_names_row_and_column(content, message, save):
    with pytest.raises(InputError, match=rf"wind\.csv.*{message}"):
        read_columns(save(content), ["v"])


def test_missing_file_error_suggests_similar_name(save):
    with pytest.raises(InputError, match=r"Did you mean 'wind\.csv'"):
        read_columns(save(CLEAN).with_name("wnid.csv"), ["speed"])


def test_later_chunk_resolves_date_order_and_keeps_row_numbers(save, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SIZE", 20)
    content = "t,v\n" + ",1\n" * 20 + "01/02/2013,1\n" * 20 + "\n13/02/2013,x\n"
    chunks = [chunk["t"] for chunk in iter_chunks(save(content), ["t"])]
    assert len(chunks) > 10
    expected = np.array(["NaT"] * 20 + ["2013-02-01"] * 20 + ["2013-02-13"], "M8[us]")
    assert_array_equal(np.concatenate(chunks), expected)
    with pytest.raises(InputError, match="row 43, column 'v'"):
        read_columns(save(content), ["v"])


def test_plain_file_is_read_without_pandas(save):
    path = save("t,site,v\n2013-01-01T06:00:00Z,A,1.5\n2013-01-02T06:00:00Z,B,NA\n")
    program = (
        "import sys; from fieldfit.tables import read_columns;"
        "read_columns(sys.argv[1], ['t', 'v'], ['site']); sys.exit('pandas' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program, path]).returncode == 0


NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
LABELS = st.text('ab07 ,;\t"\né', max_size=6).map(lambda label: f"s{label}s")


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    rows=st.lists(st.tuples(NUMBERS, LABELS, NUMBERS), min_size=1, max_size=12),
    dialect=st.sampled_from([",.", ";,", "\t."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    title=st.sampled_from(["", "A title\n\n", "# a, comment\n"]),
    block=st.sampled_from([7, 10**6]),
)
def test_quoted_cells_round_trip(tmp_path_factory, rows, dialect, encoding, title, block):
    delimiter, decimal = dialect
    content = io.StringIO()
    cells = [(repr(a).replace(".", decimal), b, repr(c).replace(".", decimal)) for a, b, c in rows]
    csv.writer(content, delimiter=delimiter, lineterminator="\n").writerows([tuple("abc"), *cells])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes((title + content.getvalue()).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streams, "BLOCK_SIZE", block)
        columns = read_columns(path, ["a", "b", "c"], ["b"])
        frame = read_frame(path)
    assert list(zip(*columns.values(), strict=True)) == rows
    assert list(map(tuple, frame.to_numpy())) == cells

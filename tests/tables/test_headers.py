"""Headers, comments and footers of instruments and simulations, and the `read` options."""

import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pydantic import ValidationError

from fieldfit.errors import InputError
from fieldfit.tables import (
    ColumnMetadata,
    ReadOptions,
    get_column_metadata,
    get_default_columns,
    iter_frames,
    read_columns,
    streams,
    text_body,
)

EXPECTED = [1.5, 2.5, 3.5]
ROWS = "0.1 1.5 7\n0.2 2.5 8\n0.3 3.5 9\n"
CSV_ROWS = ROWS.replace(" ", ",")


@pytest.fixture
def read(tmp_path):
    def read_text(content, name="v", **options):
        path = tmp_path / "table.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_columns(path, [name], options=ReadOptions(**options))[name]

    return read_text


READ_BY_DEFAULT = {
    "TOA5": '"TOA5","mast","7"\n"t","v","w"\n"TS","m/s","V"\n"","Avg",""\n' + CSV_ROWS,
    "RDB": "# gauge\nt\tv\tw\n5s\t14n\t10d\n" + ROWS.replace(" ", "\t"),
    "IPAC": "\\key = 1\n|t   |v   |w  |\n|real|real|int|\n|    |m   |   |\n|null|null|null|\n"
    + ROWS,
    "dashes": "t v w\n--- --- ---\n" + ROWS,
    "Markdown": "| t | v |\n|---|---|\n| 1 | 1.5 |\n| 2 | 2.5 |\n| 3 | 3.5 |\n",
    "one unit": "t,v,w\n,m/s,\n" + CSV_ROWS,
    "reciprocal unit": "t,v,w\ns,1/s,m\n" + CSV_ROWS,
    "units in a comment": "#t v w\n#s m/s degC\n" + ROWS,
    "percent preamble": "% Model: beam 3\n% t v w\n" + ROWS + "% done\n",
    "xvg": '@ title "a b"\n@ s0 legend "v"\n@ s1 legend "w"\n@ legend v on\n' + ROWS,
    "SExtractor": "# 1 T Time\n# 2 V Flux of it [count]\n# 3 W Width\n" + ROWS,
    "metadata above a header": "# v measured daily\nt v w\n" + ROWS,
    "metadata above a comment header": "# v = 5\n# v in bar\n# t v w\n" + ROWS,
    "trailing comments": "t v w # names\n0.1 1.5 7 # a b\n0.2 2.5 8\n0.3 3.5 9# c\n",
    "trailing comments in CSV": "t,v\n1,1.5 # a, b\n2,2.5\n3,3.5 #c\n",
    "hash in a label": "road,v\nRoute 66 #2,1.5\nRoute # 7,2.5\nA,3.5\n",
    "identifiers": "id,v\n#1001,1.5\n#1002,2.5\n#1003,3.5\n",
    "handles": "user,v\n@ann,1.5\n@ home,2.5\n%bob,3.5\n",
    "comment after a stray quote": 't,v,size\n0.1,1.5,5"\n#9,9,9\n0.2,2.5,a\n0.3,3.5,b\n',
    "vectors": "# t u v\n1 ( 1.0 , 2 , 3 ) 1.5\n2 ( 4 , 5 , -6 ) 2.5\n3 ( 7 , 8 , 9 ) 3.5\n",
    "vectors in CSV": "u,v\n[1,2,3],1.5\n[4,5,6],2.5\n[7,8,9],3.5\n",
    "numbered notes": "# 1 First run\n# 2 Second run\n# 3 Third run\n# t v w\n" + ROWS,
    "mixed tabs and spaces": "# t v w\n0.1  1.5\t7\n0.2  2.5\t8\n0.3  3.5\t9\n",
    "PLUMED adds a column": "#! FIELDS t v\n1 1.5\n#! FIELDS t w v\n2 7 2.5\n3 8 3.5\n",
    "PLUMED reorders": "#! FIELDS v w\n1.5 7\n2.5 8\n#! FIELDS w v\n#! SET a 1\n9 3.5\n",
    "repeated comment header": "# v w\n1.5 7\n# v w\n2.5 8\n3.5 9\n",
}


@pytest.mark.parametrize("block_size", [9, 2**20])
@pytest.mark.parametrize("content", READ_BY_DEFAULT.values(), ids=READ_BY_DEFAULT)
def test_read_by_default(content, block_size, read, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SIZE", block_size)
    assert_array_equal(read(content), EXPECTED)


@pytest.mark.parametrize(
    "content",
    [
        '@ title "Energy"\n@TYPE xy\n@ subtitle "all"\n' + ROWS,
        "1  1.5\t7\t\n2  2.5\t8\t\n3  3.5\t9\t\n",
        "0,1 1,5\n0,2 2,5\n0,3 3,5\n",
        "0,1\n0.5,1.5\n0.6,2.5\n0.7,3.5\n",
        "#1001,1.5\nA7,2.5\nB8,3.5\n",
    ],
)
def test_position_without_header(content, read):
    assert_array_equal(read(content, "y1"), EXPECTED)


# The content, and the option that resolves it.
AMBIGUOUS = {
    "missing token": ("t,v\n1,1.5\n2,2.5\n3,3.5\n4,MM\n", {"missing": "MM"}),
    "legend": ("t,v,w\n" + CSV_ROWS + "\nv: speed\n\nProvider\n\n", {"footer_lines": 4}),
    "row count": ("t,v\n1,1.5\n2,2.5\n3,3.5\nRows,3\n", {"footer_lines": 1}),
    "label like a total": ("k,v\nmin,1.5\nmax,2.5\nmean,3.5\n", {"footer_lines": 0}),
    "annotation": ("t v\n1 1.5\n2 2.5\n3 3.5*  Provisional\n", {"comment": "*"}),
    "identifier": ("id,v\n1000,1.5\n#1001,2.5\n1002,3.5\n", {"comment": ""}),
    "commented row": ("id,v\n1,1.5\n#2,9\n3,2.5\n4,3.5\n", {"comment": "#"}),
    "two headers": ("v measured daily\nt v w\n" + ROWS, {"header_line": 2}),
    "prose": ("# v in bar\n" + ROWS, {"names": ["t", "v", "w"]}),
    "earlier comment": (
        "# v sensor log\n# created yesterday evening\n" + ROWS,
        {"names": ["t", "v", "w"]},
    ),
    "shifted labels": (
        "#          v    spread  days\n" + "".join(f" 2001    {v}    0.1\n" for v in EXPECTED),
        {"names": ["year", "v", "spread"]},
    ),
    "encoding": ("имя,v\nЃ,1.5\nб,2.5\nв,3.5\n".encode("cp1251"), {"encoding": "cp1251"}),
    "delimiter": ("t:v\n1:1.5\n2:2.5\n3:3.5\n", {"delimiter": ":"}),
    "decimal": ("t;v\n1;1.500\n2;2.500\n3;3.500\n", {"decimal": "."}),
}


@pytest.mark.parametrize(("content", "options"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_error_names_the_option_that_resolves_it(content, options, read):
    with pytest.raises(InputError, match=rf"read\.{next(iter(options))}"):
        read(content)
    values = read(content, **options)
    assert_array_equal(values[~np.isnan(values)], EXPECTED)


@pytest.mark.parametrize(
    "content",
    [
        "# v w\n1 7\n2 8\n# w v\n9 3\n",
        "# t v\n1 7\n# t w\n2 8\n",
        "# v w\n1 7\n# v w u\n2 8 0\n3 9 0\n4 9 0\n",
        "v,w\n1,7\nv,w,u\n2,8,0\n3,9,0\n4,9,0\n",
        "g,v\nA,1\nv,g\n2,B\n3,C\n4,D\n",
        "v,w\n1,7\n\nu,v,w\n2,8,0\n3,9,0\n4,9,0\n",
        "#! FIELDS t v\n1 7\n#! FIELDS t w\n2 8\n",
    ],
)
def test_later_header_never_drops_or_pools_rows(content, read):
    with pytest.raises(InputError, match=r"rows? \d"):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "# v 300\n1 2\n3 4\n",
        "v,300\nt,p\n1,2\n3,4\n",
        "Variable,v\n\nt,p\n1,2\n3,4\n",
        "# Variable,v\nt,p\n1,2\n3,4\n",
    ],
)
def test_metadata_with_the_width_of_a_row_is_not_the_header(content, read):
    with pytest.raises(InputError, match="no column 'v'"):
        read(content)


def test_brackets_and_numbers_in_labels_stay_as_written(tmp_path):
    (path := tmp_path / "t.csv").write_text("Site (1),v\nfoo [1] x,2\n(2),4\n")
    assert_array_equal(read_columns(path, [], ["Site (1)"])["Site (1)"], ["foo [1] x", "(2)"])
    path.write_text("road\nRoute 66\nRoute 7\n")
    assert_array_equal(read_columns(path, [], ["road"])["road"], ["Route 66", "Route 7"])


def test_pandas_default_header_is_not_a_row(tmp_path, read):
    values = np.random.default_rng(0).normal(size=(5, 2))
    pd.DataFrame(values).to_csv(path := tmp_path / "t.csv", index=False)
    assert get_default_columns(path) == ("y0", "y1")
    assert_array_equal(read_columns(path, ["y1"])["y1"], values[:, 1])
    assert_array_equal(read_columns(path, ["1"])["1"], values[:, 1])
    assert_array_equal(read("0\n2\n0\n", "y"), [0, 2, 0])
    with pytest.raises(InputError, match=r"read\.header_line"):
        read("0,1\n5,6\n7,8\n", "y1")
    assert_array_equal(read("0,1\n5,6\n7,8\n", "y1", header_line=0), [1, 6, 8])
    assert_array_equal(read("0,1\n5,6\n7,8\n", "b", header_line=1, names=["a", "b"]), [6, 8])


def test_names_replace_a_multi_level_header(read):
    content = ",,theta\nlabels,,$\\theta$\n,v,\n" + CSV_ROWS
    assert_array_equal(read(content, header_line=3, names=["index", "v", "theta"]), EXPECTED)


def test_missing_codes_match_by_value(read):
    assert_array_equal(read("v\n1\n-999.00\n-99\n", missing=[-999]), [1, np.nan, -99])
    table = {"v": np.array([-999.9, 2], np.float32)}
    columns = read_columns(table, ["v"], options=ReadOptions(missing=-999.9))
    assert_array_equal(columns["v"], [np.nan, 2])


def test_date_format(read):
    content = "t,v\n01/02/2013,1\n03/04/2013,2013\n"
    assert_array_equal(read(content, "t.month", date_format="%d/%m/%Y"), [2, 4])
    assert_array_equal(read(content, "t.month", date_format="%m/%d/%Y"), [1, 3])
    assert_array_equal(read("v\n2013\n2014\n", date_format="%Y"), [2013, 2014])
    with pytest.raises(InputError, match=r"row 2.*read\.date_format='%Y%j'"):
        read(content, "t", date_format="%Y%j")


@pytest.mark.parametrize(
    "options", [{"delimiter": ",,"}, {"encoding": "hex"}, {"header_line": -1}, {"sheet": "a"}]
)
def test_invalid_options(options):
    with pytest.raises(ValidationError):
        ReadOptions(**options)


def test_plumed_declares_periods(tmp_path):
    (path := tmp_path / "COLVAR").write_text(
        "#! FIELDS psi chi d\n#! SET min_psi -pi\n#! SET max_psi pi\n#! SET min_chi 0\n"
        "#! SET max_chi 2*pi\n#! SET min_d 0\n#! SET max_d 4\n#! SET periodic_d false\n" + ROWS
    )
    assert get_column_metadata(path, ["PSI", "chi", "d"]) == {
        "PSI": ColumnMetadata(period=(-math.pi, math.pi)),
        "chi": ColumnMetadata(period=(0, math.tau)),
        "d": ColumnMetadata(),
    }


def test_frames_hold_the_rows_of_each_chunk_as_written(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SIZE", 30)
    (path := tmp_path / "t.csv").write_text("g;v\n" + "".join(f"0{i};{i},50\n" for i in range(20)))
    chunks = list(iter_frames(path, ["v", "g"], {"group": "g"}))
    assert len(chunks) > 2
    assert_array_equal(np.concatenate([columns["g"] for columns, _ in chunks]), range(20))
    for columns, frame in chunks:
        assert list(frame) == ["g", "v"]
        assert frame["g"].tolist() == columns["group"].tolist()
        assert frame["v"].tolist() == [f"{v:.2f}".replace(".", ",") for v in columns["v"]]


def test_each_row_is_parsed_once(read, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_SIZE", 40)
    parsed, read_csv = [], text_body.arrow_csv.read_csv

    def record_input(data, *options):
        parsed.append(data.to_pybytes())
        return read_csv(data, *options)

    monkeypatch.setattr(text_body.arrow_csv, "read_csv", record_input)
    months = read("t,v\n" + ",1\n" * 30 + "01/02/2013,1\n" * 30 + "13/02/2013,1\n", "t.month")
    assert_array_equal(months, [np.nan] * 30 + [2] * 31)
    assert len(parsed) > 5
    assert b"".join(parsed).count(b",1\n") == 61

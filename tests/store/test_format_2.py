"""Stores of format 2 give the answers that they gave when they were written.

`write_format_2_fixtures.py` describes the archive that this test reads.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd

import fieldfit as ff


def test_stores_give_their_recorded_answers(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("format_2.tar.xz"), tmp_path)
    table, stores = pd.read_parquet(tmp_path / "rows.parquet"), sorted(tmp_path.glob("*.zarr"))
    assert len(stores) == 11
    for store in stores:
        results = ff.open(store)
        actual = dict(results.dataset.data_vars, pdf=results.pdf(table))
        with np.load(store.with_suffix(".npz")) as answers:
            for name, expected in answers.items():
                np.testing.assert_allclose(actual[name], expected, 1e-6, err_msg=f"{store} {name}")

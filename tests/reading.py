"""What the tests of the readers share."""

import pandas as pd

from fieldfit.tables import iter_frames


def read_frame(table, names=()):
    """Return the frames of `iter_frames` as one."""
    chunks = iter_frames(table, (), names, allow_cross_join=True)
    return pd.concat([frame for _, frame in chunks], ignore_index=True)

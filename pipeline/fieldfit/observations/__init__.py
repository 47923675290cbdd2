"""The rows of many datasets at once: validated, weighted, summarised, and how they were recorded.

`validate_sources` turns sources into `ValidatedBatch` records, and `prepare_batch` adds point
masses and quantisation steps. Arrays have the shape (member, row), one member for each dataset.
"""

from fieldfit.observations.atom_detection import get_point_mass_indices
from fieldfit.observations.batch import SUMMARY_LEVELS, ColumnSummary, MaskChunk, ValidatedBatch
from fieldfit.observations.bucketing import ChunkFactory
from fieldfit.observations.chunk_cache import MAX_CACHED_ROWS, ChunkCache
from fieldfit.observations.preparation import PreparedBatch, prepare_batch
from fieldfit.observations.quantiles import (
    Marginal,
    compute_marginal,
    compute_median_and_spread,
    compute_quantiles,
)
from fieldfit.observations.row_validation import iter_usable_rows, read_usable_rows
from fieldfit.observations.rows import Rows
from fieldfit.observations.validation import validate_sources

__all__ = [
    "MAX_CACHED_ROWS",
    "SUMMARY_LEVELS",
    "ChunkCache",
    "ChunkFactory",
    "ColumnSummary",
    "Marginal",
    "MaskChunk",
    "PreparedBatch",
    "Rows",
    "ValidatedBatch",
    "compute_marginal",
    "compute_median_and_spread",
    "compute_quantiles",
    "get_point_mass_indices",
    "iter_usable_rows",
    "prepare_batch",
    "read_usable_rows",
    "validate_sources",
]

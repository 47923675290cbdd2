"""A source that exceeds the memory limit is read once, and gives the same rows."""

import tempfile
import tracemalloc

import numpy as np
import pytest

from fieldfit.config.settings import parse_settings
from fieldfit.errors import InputError
from fieldfit.observations import ChunkCache, chunk_cache, prepare_batch, validate_sources
from fieldfit_kernels.backend import to_host

CHUNK_ROWS = 70_000


class CountingSource:
    """Yields zero-inflated, masked rows, and counts how often it is read."""

    def __init__(self, chunk_count):
        self.chunk_count, self.read_count = chunk_count, 0

    def __call__(self):
        self.read_count += 1
        rng = np.random.default_rng(0)
        for index in range(self.chunk_count):
            is_positive = (rng.random(CHUNK_ROWS) < 0.9) & (index != 1)
            counts = np.where(np.arange(CHUNK_ROWS) < 10 * index, np.nan, 1.0)
            yield {"y": rng.gamma(2, size=CHUNK_ROWS) * is_positive, "n": counts}


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(chunk_cache, "MAX_CACHED_ROWS", CHUNK_ROWS)


def test_spilled_source_is_read_once(device, small_cache):
    source, settings = CountingSource(4), parse_settings({"y": "y", "counts": "n"})
    (batch,), _ = validate_sources([source], settings, device)
    prepared = prepare_batch(batch, settings)
    continuous = np.concatenate([rows.get_member(0).values[0] for rows in prepared.iter_chunks()])
    masked_count = sum(to_host(c.present - c.exposure).sum() for c in batch.iter_mask_chunks())
    assert source.read_count == 1
    assert batch.is_streamed and batch.has_mask and not batch.sketch.is_complete
    expected = np.concatenate([chunk["y"][chunk["n"] == 1] for chunk in source()])
    np.testing.assert_array_equal(continuous, expected[expected > 0])
    assert masked_count == 60
    assert prepared.point_masses.tolist() == [[0]]
    assert prepared.ranges.tolist() == [[[continuous.min(), continuous.max()]]]
    assert batch.quantiles[0, 0, 12] == pytest.approx(np.quantile(expected, 0.75), rel=1e-3)


def test_source_that_can_be_reread_is_not_copied(small_cache, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    source, settings = CountingSource(3), parse_settings({"y": "y"})
    (batch,), _ = validate_sources([source], settings, can_reread=True)
    assert sum(rows.weights.size for rows in batch.iter_chunks()) == 3 * CHUNK_ROWS
    assert "Set TMPDIR" in str(validate_sources([source], settings)[1][0])


def test_peak_memory_does_not_grow_with_the_rows(small_cache):
    settings, peaks = parse_settings({"y": "y"}), []
    for chunk_count in (5, 40):
        tracemalloc.start()
        (batch,), _ = validate_sources([CountingSource(chunk_count)], settings)
        assert sum(rows.weights.size for rows in batch.iter_chunks()) == chunk_count * CHUNK_ROWS
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.parametrize("can_reread", [False, True])
def test_late_read_error_fails_only_its_source(can_reread):
    def read_truncated_file():
        yield from CountingSource(3)()
        raise InputError("The file is truncated.")

    sources, settings = [read_truncated_file, CountingSource(1)], parse_settings({"y": "y"})
    (batch,), errors = validate_sources(sources, settings, can_reread=can_reread)
    assert (batch.indices.tolist(), list(errors)) == ([1], [0])


def test_cache_loads_in_any_order_and_leaves_no_named_file(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    cache, chunks = ChunkCache(max_row_count=5), [np.arange(size) for size in (4, 9, 1, 3, 2)]
    loaders = [cache.add(chunk, len(chunk)) for chunk in chunks[:-1]]
    loaders[1]()  # moves the file position before the next write
    loaders.append(cache.add(chunks[-1], 2))
    del cache
    for index in (4, 0, 3, 1, 2, 4):
        np.testing.assert_array_equal(loaders[index](), chunks[index])
    assert [load() is chunk for load, chunk in zip(loaders, chunks, strict=True)] == [1, 0, 1, 0, 0]
    assert not list(tmp_path.iterdir())

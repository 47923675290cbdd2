"""The encoding of a fit, and of the pack files that hold it."""

import struct
from dataclasses import fields, is_dataclass, replace

import google_crc32c
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

import fieldfit as ff
from fieldfit.store.chunks import ChecksumError
from fieldfit.store.codec import decode_fit, encode_fit
from fieldfit.store.packs import find_valid_offsets, get_pack_path, read_document, write_pack
from fieldfit.store.reader import Store

GOLDEN_DOCUMENT = {
    "distribution": {
        "x": [],
        "y": ["v"],
        "dates": [],
        "frame": "box",
        "transforms": [
            {
                "origin": 10.0,
                "unit": 4.0,
                "low": -np.inf,
                "high": np.inf,
                "is_periodic": False,
                "log_span": None,
                "cdf": {
                    "knots": np.array([0.0, 1.0]),
                    "heights": np.array([1.0, 1.0]),
                    "mass_below": 0.125,
                    "mass_above": 0.375,
                    "tail_power": 2.0,
                },
                "location_scale": None,
                "step": 0.0,
                "wide_steps": None,
                "tails": None,
                "extrapolation": None,
                "polynomial": None,
            }
        ],
        "values": np.ones(4),
        "residual": None,
        "atoms": {
            "values": np.array([11.0]),
            "width": 0.01,
            "shares": np.array([0.2]),
            "bounds": (-np.inf, np.inf),
        },
        "bins": [],
    },
    "problem": {
        "settings": {"y": ["v"]},
        "x_axes": [],
        "y_axes": [{"cell_count": 4, "edge": "free", "margin": 1.5}],
        "counts": np.array([1.0, 2.0, 2.0, 1.0]),
        "log_exposure": None,
        "blur_widths": None,
        "group_counts": None,
        "censored_counts": None,
        "log_lengths": [-1.0],
        "log_amplitude": 0.5,
        "log_smoothness": 0.75,
        "log_trend": 2.0,
        "quantization_steps": np.zeros(1),
        "log_jacobian": -3.0,
    },
    "report": {
        "energy": -1.5,
        "converged": True,
        "message": "",
        "history": np.array([[0.0, 0.0, 1.0], [-1.5, 1.0, 0.0]]),
        "device": "cpu",
    },
    "field": np.zeros(4),
    "multiplier": np.array(6.0),
    "chosen": {"frame": "box"},
    "quantiles": np.linspace(10, 14, 17)[None],
    "row_count": 8,
    "effective_row_count": 7.5,
    "log_evidence": -4.25,
    "atom_fit": None,
    "band_factor": 2.5,
}
"""Format 2. If a rename in the model makes you change this, change the codec instead."""


def pack_document(directory, document):
    pack_id, _ = write_pack(directory, [document])
    return get_pack_path(directory, pack_id)


def assert_same_record(actual, expected):
    """Compare every field of nested dataclasses, so that none can be left out of the codec."""
    if is_dataclass(expected):
        assert type(actual) is type(expected)
        for field in fields(expected):
            assert_same_record(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, tuple):
        assert isinstance(actual, tuple)
        for pair in zip(actual, expected, strict=True):
            assert_same_record(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert actual == expected


def test_golden_document_is_encoded_to_the_same_bytes(tmp_path):
    document = encode_fit(decode_fit(GOLDEN_DOCUMENT))
    assert document["problem"]["settings"]["y"] == ["v"]
    document["problem"]["settings"] = {"y": ["v"]}  # the other keys are those of docs/settings.md
    actual, expected = (pack_document(tmp_path, each) for each in (document, GOLDEN_DOCUMENT))
    assert actual.read_bytes() == expected.read_bytes()


def test_golden_document_has_its_closed_form_answers():
    fit = decode_fit(GOLDEN_DOCUMENT)
    density = ff.Density(fit)
    # 0.8 of the mass is continuous, and half of that is uniform from 10 to 14.
    np.testing.assert_allclose(density.pdf([12.0]), 0.8 * 0.5 / 4)
    np.testing.assert_allclose(density.cdf([10.0, 14.0]), [0.8 * 0.125, 0.2 + 0.8 * 0.625])
    assert (density.energy, density.log_evidence, density.steps) == (-1.5, -4.25, 1)
    assert fit.problem.lattice.mode_shape == (4 + 2 * 6,)


def test_pack_has_the_documented_bytes(tmp_path):
    array = b"<f8\x01" + struct.pack("<Qd", 1, 0.5)
    payload = b"\x82\xa1a\xc7\x14\x01" + array + b"\xa1b\x92\xc0\x07"
    checksum = struct.pack("<I", google_crc32c.value(payload))
    path = pack_document(tmp_path, {"a": np.array([0.5]), "b": [None, np.int64(7)]})
    assert path.read_bytes() == struct.pack("<Q", len(payload) + 4) + payload + checksum


@pytest.mark.parametrize("case", ["atoms", "adaptive", "mask", "discrete"])
def test_every_field_of_a_fit_is_stored(tmp_path, case):
    rng = np.random.default_rng(0)
    a, b = rng.uniform(size=(2, 200))
    v, fit_settings = {
        "atoms": (np.where(b < a, 0, rng.gamma(2, size=200)), {"seed": 2**70}),
        "discrete": (rng.poisson(1 + a), {}),
        "adaptive": (np.exp(4 * a + b).round(1), {"frame": "adaptive"}),
        "mask": (b, {"counts": "n", "bounds": {"a": (0, 1), "v": (0, 1)}, "resolution": 0.1}),
    }[case]
    table = {"a": a, "v": v, "n": np.where(a + b < 0.3, np.nan, 2.0)}
    fit = ff.fit(table, x="a", y="v", grid=10, **fit_settings).result
    assert_same_record(decode_fit(read_document(pack_document(tmp_path, encode_fit(fit)), 0)), fit)


@pytest.mark.parametrize(
    ("case", "mode_shape"),
    [("point_masses", (80,)), ("weights", (12, 24)), ("periodic", (8, 16))],
)
def test_format_1_fit_has_the_lattice_of_its_release(fixtures, case, mode_shape):
    fit = Store(fixtures / f"saved/{case}.zarr").read_fit((0,))
    assert fit.problem.lattice.mode_shape == mode_shape
    recomputed = ff.Density(replace(fit, log_evidence=None)).log_evidence
    assert recomputed == pytest.approx(fit.log_evidence, abs=0.02)


def test_priors_of_one_dataset_store_little_besides_their_fields(tmp_path):
    table = dict(zip("ab", np.random.default_rng(0).uniform(size=(2, 20_000)), strict=True))
    fixed = {"x": "a", "y": "b", "grid": 64, "frame": "box"}
    priors = [ff.Matern(length=0.3, amplitude=amplitude, smoothness=2.5) for amplitude in (1, 2, 3)]
    fits = [ff.fit(table, prior=prior, **fixed).result for prior in priors]
    pack_id, offsets = write_pack(tmp_path, map(encode_fit, fits))
    path = get_pack_path(tmp_path, pack_id)
    assert offsets[2] - offsets[1] < 1.4 * fits[0].field.nbytes  # field, density and counts: 3
    for fit, offset in zip(fits, offsets, strict=True):
        assert_same_record(decode_fit(read_document(path, offset)), fit)


@settings(max_examples=25)
@given(
    array=array_strategies.arrays(
        st.sampled_from(["f8", "f4", "i2", "u1", "?"]),
        array_strategies.array_shapes(min_dims=0, min_side=0),
    ),
    repeats=st.sampled_from([1, 20_000]),
    text=st.text(st.characters()),
    integer=st.integers(-(2**80), 2**80),
)
def test_any_document_is_read_back_exactly(tmp_path, array, repeats, text, integer):
    large = np.resize(array, (repeats, 2)).T
    document = {"array": array, "large": [large, large[::-1]], text: {"value": integer}}
    pack_id, (offset,) = write_pack(tmp_path, [document])
    np.testing.assert_equal(read_document(get_pack_path(tmp_path, pack_id), offset), document)


def test_corrupt_record_invalidates_only_the_documents_that_need_it(tmp_path):
    shared, other = np.random.default_rng(0).normal(size=(2, 4096))
    documents = [{"a": shared}, {"a": other}, {"a": shared.copy()}, {"b": 1}]
    pack_id, offsets = write_pack(tmp_path, documents)
    path = get_pack_path(tmp_path, pack_id)
    assert find_valid_offsets(path, offsets) == set(offsets)
    content = bytearray(path.read_bytes())
    content[100] ^= 1
    path.write_bytes(content)
    assert find_valid_offsets(path, offsets) == {offsets[1], offsets[3]}
    path.write_bytes(content[:-1])
    assert find_valid_offsets(path, offsets) == {offsets[1]}
    with pytest.raises(ChecksumError):
        read_document(path, offsets[3])


def test_object_array_is_neither_written_nor_read(tmp_path):
    with pytest.raises(TypeError, match="cannot hold"):
        pack_document(tmp_path, {"a": np.array([print])})
    payload = b"\x81\xa1a\xc7\x14\x01|O8\x01" + struct.pack("<QQ", 1, 0)
    checksum = struct.pack("<I", google_crc32c.value(payload))
    (tmp_path / "pack").write_bytes(struct.pack("<Q", len(payload) + 4) + payload + checksum)
    with pytest.raises(ValueError, match="OBJECT"):
        read_document(tmp_path / "pack", 0)

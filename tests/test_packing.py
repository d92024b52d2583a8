"""Every packed weight unpacks to the checkpoint's bits. The decoder here follows csrc/kernel/format.h on its own."""

from functools import cache

import numpy as np
import pytest
import torch
from checkpoints import write_model
from hypothesis import given, settings
from hypothesis import strategies as st

import monokernel
from monokernel import _core
from monokernel._core import Format, Layout
from monokernel.checkpoint import open_checkpoint
from monokernel.projections import projections

LAYOUTS = [Layout.CPU, Layout.NVIDIA, Layout.AMD]


@cache
def positions(layout, format):
    return np.array(
        [[_core.code_position(layout, format, output, column) for column in range(64)] for output in range(16)]
    )


def unpack(tiles, notes, outputs, layout, format):
    if format == Format.PACKED:
        units = tiles.reshape(-1, 1536)
        words = units[:, 1024:].copy().view(np.uint32)
        high = np.concatenate([words, words << 4 | words >> 28], 1).view(np.uint8) & 0x87
        codes = units[:, :1024] | high.astype(np.uint16) << 8
    else:
        codes = tiles.view(np.uint16).reshape(-1, 1024)
    bits = codes[:, positions(layout, format)].reshape(outputs // 16, -1, 16, 64).swapaxes(1, 2).reshape(outputs, -1)
    if format != Format.PACKED:
        return bits
    assert not ((bits & 0x7F80 == 0) & (bits & 0x7F != 0)).any(), "a subnormal code"
    shifts = (np.log2(notes[:outputs].astype(np.float64)) + 64).astype(np.uint16)
    bits = np.where(bits & 0x7FFF == 0, bits, bits + (shifts[:, None] << 7))
    count = notes.view(np.uint32)[2 * outputs + outputs // 16]
    first, second = notes[len(notes) - 2 * count :].view(np.uint32).reshape(-1, 2).T
    assert not (bits[second & 0xFFFFFF, first & 0xFFFF] & 0x7FFF).any(), "an outlier that also has a code"
    bits[second & 0xFFFFFF, first & 0xFFFF] = first >> 16
    return bits


def round_trip(bits, layout, format=Format.PACKED):
    outputs = -(-len(bits) // 16) * 16
    order = np.pad(np.arange(len(bits), dtype=np.int32), (0, outputs - len(bits)), constant_values=-1)
    tiles = np.full(_core.tiles_bytes(outputs, bits.shape[1], format), 0xAB, np.uint8)
    notes = _core.pack([bits], order, None, format, layout, tiles, 3)
    if notes is None:
        return None
    whole = unpack(tiles, notes, outputs, layout, format)
    assert not whole[len(bits) :].any()
    assert not whole[:, bits.shape[1] :].any()
    return whole[: len(bits), : bits.shape[1]]


def gaussian(generator, outputs, columns, exponent=-6):
    values = torch.from_numpy(generator.standard_normal((outputs, columns)) * 2.0**exponent)
    return values.bfloat16().view(torch.uint16).numpy()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_bit_pattern(layout):
    """Once among its neighbours, where most have a code, and once among trained-looking weights, where few do."""
    patterns = np.arange(2**16, dtype=np.uint16)
    among_neighbours = np.pad(patterns.reshape(-1, 64), ((0, 0), (0, 8192)))
    assert np.array_equal(round_trip(among_neighbours, layout), among_neighbours)
    finite_and_small = patterns[patterns & 0x7FFF < 0x3F80]
    among_others = gaussian(np.random.default_rng(0), len(finite_and_small), 1024, exponent=0)
    among_others[:, 77] = finite_and_small
    assert np.array_equal(round_trip(among_others, layout), among_others)


@settings(max_examples=60)
@given(st.integers(1, 50), st.integers(1, 300), st.integers(-100, 60), st.sampled_from(LAYOUTS), st.integers(0, 99))
def test_any_size_and_scale(outputs, columns, exponent, layout, seed):
    bits = gaussian(np.random.default_rng(seed), outputs, columns, exponent)
    for format in (Format.PACKED, Format.BF16, Format.FLOAT16):
        assert np.array_equal(round_trip(bits, layout, format), bits)


def test_too_many_outliers_are_refused():
    generator = np.random.default_rng(0)
    assert round_trip(generator.integers(0, 2**16, (32, 256), dtype=np.uint16), Layout.CPU) is None
    one_bad_output = gaussian(generator, 4096, 512)
    one_bad_output[5, 1:] = 0x0100
    assert round_trip(one_bad_output, Layout.CPU) is None


def assert_same_bits(folder, dtype):
    checkpoint = open_checkpoint(folder)
    with monokernel.load(folder, device="cpu") as model:
        matrices = model.engine.target.weights.matrices
    for place, projection in projections(checkpoint.description).items():
        stored = torch.cat([checkpoint.tensors[part.weight] for part in projection.parts]).to(dtype)
        matrix, real = matrices[place], projection.order >= 0
        assert sorted(projection.order[real]) == list(range(len(stored)))
        bits = unpack(matrix.tiles.numpy(), matrix.notes.numpy(), matrix.outputs, Layout.CPU, matrix.format)
        assert np.array_equal(bits[real, : stored.shape[1]], stored.view(torch.uint16).numpy()[projection.order[real]])
    return {matrices[place].format for place in projections(checkpoint.description)}


def test_float16_keeps_its_values(tmp_path):
    assert assert_same_bits(write_model(tmp_path, dtype=torch.float16), torch.float16) == {Format.FLOAT16}


@pytest.mark.download
@pytest.mark.parametrize("size", ["135M", pytest.param("360M", marks=pytest.mark.slow)])
def test_smollm2_is_packed_exactly(hub_folder, size):
    assert assert_same_bits(hub_folder(size), torch.bfloat16) == {Format.PACKED}

"""weights="fp8" and weights="int4"."""

import pytest
import torch
from checkpoints import edit_tensors, random_ids, reference, write_model
from hypothesis import given, settings
from hypothesis import strategies as st
from quantised_checkpoints import int4_grid, write_quantised

import monokernel
from monokernel import CheckpointError, quantiser
from monokernel._core import Format
from monokernel.bench.accuracy import relative_error
from monokernel.bench.quality import measure_quality
from monokernel.quantised import WHOLE_ROW, Code, Quantised
from monokernel.quantiser import quantise

matrices = st.builds(
    lambda columns, exponent, seed: (
        torch.randn(32, columns, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    ).bfloat16(),
    st.integers(1, 300),
    st.integers(-10, 10),
    st.integers(0, 99),
)


@settings(max_examples=40)
@given(matrices)
def test_fp8_rounds_as_pytorch_does(weights):
    held = quantise(weights, Format.FP8, torch.ones(weights.shape[1]))
    assert torch.equal(held.scales, weights.float().abs().amax(1, keepdim=True) / 448)
    assert torch.equal(held.codes, (weights * (1 / held.scales)).to(torch.float8_e4m3fn).view(torch.uint8))


@settings(max_examples=40)
@given(matrices.filter(lambda weights: weights.shape[1] >= 32))
def test_int4_beats_plain_rounding(weights):
    codes, zeros, scales = int4_grid(weights.float(), 64)
    groups = torch.arange(weights.shape[1]) // 64
    plain = (codes - zeros[:, groups]) * scales[:, groups].float()
    fitted = quantise(weights, Format.INT4, torch.ones(weights.shape[1])).dequantised()
    assert relative_error(fitted, weights.float()) < relative_error(plain, weights.float())


@pytest.mark.parametrize("format", [Format.FP8, Format.INT4])
def test_flat_groups(format):
    weights = torch.tensor([[0.0], [3.0], [-3.0], [1e-38]]).expand(4, 70)
    assert torch.allclose(quantise(weights, format, torch.ones(70)).dequantised(), weights, rtol=1e-3, atol=1e-30)


def skew(tensors):
    """The same function, with scale moved between the matrices' columns and their inputs."""

    def factors(count):
        return 4.0 ** (torch.arange(count) % 3 - 1)

    for name, tensor in tensors.items():
        if name.endswith("proj.weight") and "o_proj" not in name:
            tensor *= factors(tensor.shape[1])
        if name.endswith("layernorm.weight") or "up_proj" in name:
            tensor /= factors(len(tensor)).view(-1, *[1] * (tensor.ndim - 1))


@pytest.mark.parametrize("case", ["llama", "qwen3"])
def test_fp8_is_the_model_with_rounded_weights(backend, load_on, case_folder, tmp_path, case):
    def rounded(weight):
        return {}, quantise(weight, Format.FP8, torch.ones(weight.shape[1])).dequantised()

    _, dense = write_quantised(case_folder(case), tmp_path, {}, lambda _: rounded)
    model, ids = load_on(backend, case_folder(case), weights="fp8"), random_ids(11)
    assert reference(dense, ids).ratio(model.logits(ids)) <= 1.0


@pytest.mark.parametrize("case", ["llama", "mistral", "qwen2"])
def test_int4_balances_its_columns(fast_backend, load_on, tmp_path, monkeypatch, case):
    edit_tensors(write_model(tmp_path, case), skew)
    ids, errors = random_ids(200), []
    exact = load_on(fast_backend, tmp_path).logits(ids)[180:]
    for strength in (quantiser.STRENGTH, 0):
        monkeypatch.setattr(quantiser, "STRENGTH", strength)
        model = load_on(fast_backend, tmp_path, weights="int4")
        assert {matrix.format for matrix in model.engine.target.weights.matrices.values()} == {Format.INT4}
        errors.append(relative_error(model.engine.logits(ids, skip=180), exact))
    assert errors[0] < errors[1]


@pytest.mark.parametrize("case", ["llama", "qwen3_moe", "gpt_oss"])
def test_the_factors_are_divided_out_exactly(load_on, fast_backend, tmp_path, monkeypatch, case):
    """Floating-point codes round alike whatever power of two they are multiplied by, so they show a wrong division."""

    def to_floats(weights, _, factors):
        codes = (weights * factors * 16).to(torch.float8_e4m3fn).view(torch.uint8)
        return Quantised(Code.FP8, codes, WHOLE_ROW, torch.full((len(codes), 1), 1 / 16))

    def leave_the_subnormals(tensors):
        for tensor in tensors.values():
            tensor += tensor.sign() / 64

    edit_tensors(write_model(tmp_path, case), leave_the_subnormals)
    monkeypatch.setattr("monokernel.packer.quantise", to_floats)
    logits = []
    for step in (0, 1):
        monkeypatch.setattr(
            quantiser, "_around_one", lambda sizes, step=step: 2.0 ** (torch.arange(len(sizes)) % 3 * step)
        )
        logits.append(load_on(fast_backend, tmp_path, weights="int4").logits(random_ids(20)))
    assert torch.equal(*logits)


@pytest.mark.parametrize("weights", ["fp8", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_nan_is_not_rounded_away(folder, weights, value):
    edit_tensors(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][5, 7:8].fill_(value))
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj has a NaN"):
        monokernel.load(folder, weights=weights)


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.parametrize(("weights", "most_divergence"), [("fp8", 0.02), ("int4", 0.2)])
def test_smollm2_keeps_its_predictions(hub_folder, weights, most_divergence):
    with monokernel.load(hub_folder("360M")) as original, monokernel.load(hub_folder("360M"), weights=weights) as model:
        assert all(text.divergence < most_divergence for text in measure_quality(model, original))

"""Finds a checkpoint's quantization_config, and refuses whatever in it is not implemented."""

from collections.abc import Iterator, Mapping
from typing import Any

from monokernel.errors import CheckpointError, UnsupportedModelError
from monokernel.files import Files
from monokernel.quantised import FINEST_GROUP

METHODS = ("compressed-tensors", "fp8", "awq", "gptq", "mxfp4")
COMPRESSIONS = ("float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized", "mixed-precision")
GROUPS = [FINEST_GROUP << shift for shift in range(10)]


def read_quantisation(files: Files, model_config: Mapping[str, Any]) -> dict[str, Any]:
    """The quantization_config, from wherever its exporter put it; empty if there is none."""
    config = model_config.get("quantization_config") or model_config.get("compression_config")
    if not config and files.has("quantize_config.json"):
        config = {"quant_method": "gptq"} | files.read_json("quantize_config.json")
    if not config and files.has("quant_config.json"):
        older = files.read_json("quant_config.json")
        config = {"quant_method": "awq", "bits": older.get("w_bit"), "group_size": older.get("q_group_size")} | older
    if config:
        _check_config(config)
    return dict(config or {})


def _check_config(config: Any) -> None:
    """Refuses, by name, whatever is not implemented."""
    if not isinstance(config, Mapping):
        raise CheckpointError("quantization_config in config.json is not a JSON object")
    try:
        for name, value, allowed in _constraints(config):
            if (value.lower() if isinstance(value, str) else value) not in allowed:
                supported = ", ".join(str(one) for one in allowed if one is not None) or "only its absence"
                raise UnsupportedModelError(
                    f"{name}={value!r} in quantization_config is not implemented; supported: {supported}"
                )
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(error, UnsupportedModelError):
            raise
        raise CheckpointError(f"quantization_config in config.json is malformed: {error}") from error


def _constraints(config: Mapping[str, Any]) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
    def of(fields: Mapping[str, Any], **rules: tuple[Any, ...]) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
        return ((name, fields.get(name), allowed) for name, allowed in rules.items())

    def blocks(name: str, sizes: Any) -> Iterator[tuple[str, Any, tuple[Any, ...]]]:
        return ((name, size, tuple(GROUPS[1:])) for size in sizes or ())

    groups = (None, -1, *GROUPS)
    yield from of(config, quant_method=METHODS)
    if (method := config["quant_method"].lower()) == "fp8":
        yield from of(config, fmt=(None, "e4m3"), weight_scale_semantics=(None,))
        yield from blocks("weight_block_size", config.get("weight_block_size"))
    elif method == "awq":
        yield from of(config, bits=(4,), group_size=groups)
        yield from of(config, version=(None, "gemm"), format=(None, "gemm"))
    elif method == "gptq":
        yield from of(config, bits=(4,), group_size=groups, pack_dtype=(None, "int32"), is_marlin_format=(None, False))
        yield from of(config, checkpoint_format=(None, "gptq", "gptq_v2"), format=(None, "gptq", "gptq_v2"))
        yield from of(config, adapter=(None,), rotation=(None,))
        for override in (config.get("dynamic") or {}).values():
            yield from of(override or {}, bits=(None, 4), group_size=groups)
    elif method == "compressed-tensors":
        yield from of(config, format=COMPRESSIONS, kv_cache_scheme=(None,), transform_config=(None, {}))
        yield "sparsity_config.format", (config.get("sparsity_config") or {}).get("format"), (None, "dense")
        for scheme in config["config_groups"].values() if config.get("config_groups") else ():
            if weights := scheme.get("weights"):
                kind = f"{weights.get('type', 'int')}{weights.get('num_bits')}"
                yield "weights", kind, ("float8", "int4", "float4")
                yield from of(weights, strategy=(None, "tensor", "channel", "group", "block"), group_size=groups)
                yield from blocks("block_structure", weights.get("block_structure"))
            yield from of(scheme, format=(None, *COMPRESSIONS))

"""llama.cpp on the CPU, on the same weights. Needs llama-cpp-python and gguf, and a Llama with plain RoPE."""

import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

from monokernel.bench.timing import Timing
from monokernel.checkpoint import Checkpoint


def write_gguf(checkpoint: Checkpoint, path: Path, weights: str) -> None:
    model, tensors = checkpoint.description, checkpoint.tensors
    config = checkpoint.config
    if config.model_type != "llama" or config.rope_parameters["rope_type"] != "default" or model.shape().biased:
        raise ValueError("the llama.cpp peer takes only llama models with default RoPE and no biases")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(model.max_context)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(len(model.layers))
    writer.add_head_count(model.heads)
    writer.add_head_count_kv(model.kv_heads)
    writer.add_key_length(model.head_dim)
    writer.add_value_length(model.head_dim)
    writer.add_rope_dimension_count(model.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(model.norm_epsilon)
    writer.add_vocab_size(model.vocabulary)
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(model.layers))
    for name in model.tensor_shapes():
        tensor, new_name = tensors[name], names.get_name(name, try_suffixes=[".weight"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp turns adjacent pairs
            tensor = tensor.view(-1, 2, model.head_dim // 2, model.hidden).transpose(1, 2).reshape(tensor.shape)
        if tensor.ndim == 1:
            writer.add_tensor(new_name, tensor.float().numpy())
        else:
            kind = gguf.GGMLQuantizationType[{"int4": "Q4_0", "fp8": "Q8_0"}.get(weights, "BF16")]
            writer.add_tensor(new_name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCppDecoder:
    """Calls llama_decode directly, and takes the argmax in NumPy, to leave out the binding's own sampling."""

    def __init__(self, checkpoint: Checkpoint, path: Path, positions: int, weights: str) -> None:
        threads = torch.get_num_threads()
        write_gguf(checkpoint, path, weights)
        self._vocabulary = checkpoint.description.vocabulary
        self._llama = llama_cpp.Llama(
            str(path), n_ctx=positions, n_threads=threads, n_threads_batch=threads, verbose=False
        )

    def feed(self, prompt: list[int]) -> torch.Tensor:
        """Returns the logits after the last token."""
        self._llama.reset()
        return torch.tensor(self._evaluate(prompt))

    def __call__(self, prompt: list[int], tokens: int) -> Timing:
        self._llama.reset()
        start, arrivals = time.perf_counter(), []
        for _ in range(tokens):
            prompt = [int(self._evaluate(prompt).argmax())]
            arrivals.append(time.perf_counter())
        return Timing.of(start, arrivals)

    def _evaluate(self, tokens: list[int]) -> np.ndarray:
        self._llama.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._llama.ctx, -1), (self._vocabulary,))

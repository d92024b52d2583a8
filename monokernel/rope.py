"""Rotary position embeddings. transformers turns a config into frequencies, and this into tables."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from monokernel.errors import UnsupportedModelError, one_line

ROPE_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: torch.Tensor
    scale: float = 1.0
    context: int = 0  # what the scaling extends the model to, where max_position_embeddings need not say so

    @classmethod
    def from_config(cls, config: PreTrainedConfig, head_dim: int) -> "Rope":
        parameters = config.rope_parameters
        kind = parameters.get("rope_type")
        if kind not in ROPE_TYPES:
            raise UnsupportedModelError(f"rope type {kind!r} is not implemented; supported: {', '.join(ROPE_TYPES)}")
        if (fraction := parameters.get("partial_rotary_factor", 1)) != 1:
            raise UnsupportedModelError(f"partial_rotary_factor={fraction} is not implemented")
        try:
            if kind == "default":
                return cls(1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim))
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
            context = (
                (parameters["factor"] or 0) * parameters["original_max_position_embeddings"] if kind == "yarn" else 0
            )
            return cls(frequencies, scale, int(context))
        except (KeyError, TypeError, ValueError) as error:
            raise UnsupportedModelError(f"the {kind} rope parameters are not usable: {one_line(error)}") from error

    def turns(self, start: int, stop: int, head_width: int) -> torch.Tensor:
        """[position][cos, sin][head_width / 2]. The angles are rounded to float32, as the model was trained."""
        angles = torch.arange(start, stop).float()[:, None] * self.frequencies
        table = torch.stack([angles.cos(), angles.sin()], 1) * self.scale
        return torch.nn.functional.pad(table, (0, head_width // 2 - len(self.frequencies)))

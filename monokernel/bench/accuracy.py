"""The accuracy promise: logits no further from transformers' float32 than 1.5 times its own bfloat16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

PROMISED_RATIO = 1.5


def load_reference(folder: Path, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, trust_remote_code=False)
    torch.nn.Module.to(model, device)
    return model


def relative_error(logits: torch.Tensor, exact: torch.Tensor) -> float:
    return float((logits.to(exact) - exact).norm() / exact.norm())


@dataclass(frozen=True)
class Reference:
    """transformers' float32 logits for a sequence, and its own error in bfloat16."""

    exact: torch.Tensor
    bf16_error: float

    @classmethod
    @torch.no_grad()
    def of(cls, stored: PreTrainedModel, bf16: PreTrainedModel, ids: list[int], last: int = 0) -> "Reference":
        """`stored` has the checkpoint's own type. The logits are those of the `last` positions, or of all."""
        batch = torch.tensor([ids], device=stored.device)
        with _in_float32(stored):
            exact = stored(batch, use_cache=False, logits_to_keep=last).logits[0]
        return cls(exact, relative_error(bf16(batch, use_cache=False, logits_to_keep=last).logits[0], exact))

    def ratio(self, logits: torch.Tensor) -> float:
        return relative_error(logits, self.exact) / self.bf16_error


@contextmanager
def _in_float32(model: torch.nn.Module) -> Iterator[None]:
    """Widens each module's weights only while it runs, so that there is never a float32 copy of the model."""
    narrow: dict[torch.nn.Parameter, torch.Tensor] = {}

    def widen(module: torch.nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(module: torch.nn.Module, *_: object) -> None:
        for parameter in module.parameters(recurse=False):
            parameter.data = narrow.pop(parameter)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        yield

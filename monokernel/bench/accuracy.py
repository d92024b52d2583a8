"""The accuracy promise: logits no further from transformers' float32 than 1.5 times its own bfloat16."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedModel

PROMISED_RATIO = 1.5


def load_reference(folder: Path, dtype: torch.dtype, device: torch.device, **options: Any) -> PreTrainedModel:
    model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, **options
    )
    torch.nn.Module.to(model, device)
    return model


def relative_error(logits: torch.Tensor, exact: torch.Tensor) -> float:
    return float((logits.to(exact) - exact).norm() / exact.norm())


class ForcedRoutes(TorchFunctionMode):
    """Stands in for each layer's top-k in turn. `routes` is [position][layer][pick], and -1 leaves the choice free."""

    def __init__(self, routes: torch.Tensor | None) -> None:
        self._routes = routes
        self.scores: list[torch.Tensor] = []  # that each layer chose by

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self._routes is None or function not in (torch.topk, torch.Tensor.topk):
            return result
        forced = self._routes[:, len(self.scores)].to(result.indices)
        self.scores.append(args[0])
        picks = forced.where(forced >= 0, result.indices)
        return torch.return_types.topk((args[0].gather(-1, picks), picks))


@dataclass(frozen=True)
class Reference:
    """transformers' float32 logits for a sequence, and its own error in bfloat16."""

    exact: torch.Tensor
    bf16_error: float

    @classmethod
    @torch.no_grad()
    def of(
        cls,
        stored: PreTrainedModel,
        bf16: PreTrainedModel,
        ids: list[int],
        last: int = 0,
        routes: torch.Tensor | None = None,
    ) -> "Reference":
        """`stored` has the checkpoint's own type. The logits are those of the `last` positions, or of all.

        `routes` has the experts that both models must pick.
        """
        batch = torch.tensor([ids], device=stored.device)
        with _in_float32(stored), ForcedRoutes(routes):
            exact = stored(batch, use_cache=False, logits_to_keep=last).logits[0]
        with ForcedRoutes(routes):
            return cls(exact, relative_error(bf16(batch, use_cache=False, logits_to_keep=last).logits[0], exact))

    def ratio(self, logits: torch.Tensor) -> float:
        return relative_error(logits, self.exact) / self.bf16_error


@contextmanager
def _in_float32(model: torch.nn.Module) -> Iterator[None]:
    """Widens each module's weights only while it runs, so that there is never a float32 copy of the model."""
    narrow: dict[torch.nn.Parameter, torch.Tensor] = {}

    def own(module: torch.nn.Module) -> list[torch.nn.Parameter]:
        """A convolution is never called: its parent uses its weights."""
        parts = [module, *(child for child in module.children() if isinstance(child, torch.nn.Conv1d))]
        return [parameter for part in parts for parameter in part.parameters(recurse=False)]

    def widen(module: torch.nn.Module, *_: object) -> None:
        for parameter in own(module):
            narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(module: torch.nn.Module, *_: object) -> None:
        for parameter in own(module):
            parameter.data = narrow.pop(parameter)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(widen))
            hooks.enter_context(module.register_forward_hook(restore))
        yield

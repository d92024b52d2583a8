"""Routing for prefill: sorts a chunk's (token, expert) pairs by expert, so that each expert is one product."""

import torch

from monokernel._core import Shape


class Routing:
    def __init__(self, logits: torch.Tensor, shape: Shape, forced: torch.Tensor | None = None) -> None:
        """`logits` are the router's outputs, in float32. `forced` has each token's experts, if they are given."""
        own = logits[:, : shape.experts]
        self.picks = own.topk(shape.picks).indices if forced is None else forced.long().clamp(0, shape.experts - 1)
        weights = own.gather(1, self.picks).softmax(1) if shape.renormalises else own.softmax(1).gather(1, self.picks)
        self._weights, self.shared_weights = weights[..., None], logits[:, shape.experts :][:, :1].sigmoid()
        self.experts, order = self.picks.flatten().sort(stable=True)
        self.tokens, self._places = order // shape.picks, order.argsort().view_as(self.picks)
        edges = torch.arange(shape.experts + 1, device=logits.device)
        self.starts = torch.searchsorted(self.experts, edges).int()  # of each expert's pairs, and then their end
        self.starts_on_host: list[int] = self.starts.tolist()

    def combine(self, outputs: torch.Tensor) -> torch.Tensor:
        """Each token's weighted sum over its pairs, in float32 and in a fixed order."""
        total = outputs[self._places[:, 0]] * self._weights[:, 0]
        for pick in range(1, self.picks.shape[1]):
            total.addcmul_(outputs[self._places[:, pick]], self._weights[:, pick])
        return total

"""Takes a chunk of a prompt through the layers on every rank, and sums their products between the stages."""

from collections.abc import Callable, Iterable

import torch

from monokernel._core import LaneHead, Stage
from monokernel.prefill import PrefillChunk, Product


class Prefill:
    def __init__(self, ranks: list[PrefillChunk]) -> None:
        self.ranks, self._shape, self._device = ranks, ranks[0].weights.shape, ranks[0].device
        self._delayed: dict[tuple[int, Stage], list[torch.Tensor]] = {}

    def fill_cache(
        self, tokens: list[int], between_layers: Callable[[], None], routes: torch.Tensor | None = None
    ) -> None:
        """`routes` receives the experts that are picked: [token][layer][pick]."""
        self.ranks[0].routes = routes
        # Nothing reads what follows the last layer's keys and values, unless hidden states are kept.
        inputs = self._run_layers(tokens, self._shape.layers - (not self._shape.keeps_hidden), between_layers)
        for rank, x in zip(self.ranks, inputs, strict=True):
            rank.finish(x)

    def logits(self, tokens: list[int], forced_routes: torch.Tensor | None = None) -> torch.Tensor:
        for rank in self.ranks:
            rank.forced_routes = None if forced_routes is None else forced_routes.to(rank.device)
        inputs, head = self._run_layers(tokens, self._shape.layers, lambda: None), LaneHead(self._shape.lane_head)
        if head in (LaneHead.SUMMED, LaneHead.AVERAGED):
            merged = self._merge_lanes(head)
            inputs = [merged.to(rank.device) * rank.weights.tables["gains"][-1] for rank in self.ranks]
        parts = [rank.multiply(x, 0, Stage.HEAD).to(self._device) for rank, x in zip(self.ranks, inputs, strict=True)]
        return (self._sum(parts) if head == LaneHead.JOINED else torch.cat(parts, 1))[:, : self._shape.vocabulary]

    def _run_layers(self, tokens: list[int], layers: int, between_layers: Callable[[], None]) -> list[torch.Tensor]:
        """Returns each rank's normalised input of the next layer, or of the head."""
        inputs = [rank.begin(tokens) for rank in self.ranks]
        for layer in range(layers):
            between_layers()
            for block, reader in ((PrefillChunk.mix, Stage.GATE_UP), (PrefillChunk.feed_forward, Stage.QKV)):
                products = [block(rank, x, layer) for rank, x in zip(self.ranks, inputs, strict=True)]
                if len(products) > 1:
                    products = self._reduce(products, layer, reader)
                inputs = [
                    rank.norm(product, layer + (reader == Stage.QKV), reader)
                    for rank, product in zip(self.ranks, products, strict=True)
                ]
        return inputs

    def _reduce(self, products: list[Product], layer: int, reader: Stage) -> list[Product]:
        """What each rank adds to its stream, as csrc/kernel/ranks.h has it."""
        shape, own = self._shape, [product.values for product in products]
        early = layer < shape.delay
        if shape.delay and layer + shape.delay < shape.layers:
            self._delayed[layer, reader] = own
        before = own if early else self._delayed.pop((layer - shape.delay, reader), own)
        if shape.apart_early if early else shape.apart_late:
            return [Product(part * shape.apart_scale) for part in own]
        total = self._sum(before)
        if before is own:
            total = (total if products[0].biases is None else total.add_(products[0].biases)).to(own[0].dtype)
            return [Product(total.to(part.device)) for part in own]
        return [Product((total.to(new.device) - old + new).to(new.dtype)) for old, new in zip(before, own, strict=True)]

    def _merge_lanes(self, head: LaneHead) -> torch.Tensor:
        def normalised(x: torch.Tensor) -> torch.Tensor:
            return x * (x.square().sum(1, keepdim=True) / self._shape.hidden + self._shape.norm_epsilon).rsqrt()

        if head == LaneHead.SUMMED:
            return normalised(self._sum(rank.residual for rank in self.ranks))
        return self._sum(normalised(rank.residual) * rank.weights.tables["post_gains"][-1] for rank in self.ranks)

    def _sum(self, parts: Iterable[torch.Tensor]) -> torch.Tensor:
        """In float32, in rank order, on the first device."""
        first, *others = parts
        total = first.to(torch.float32, copy=True)
        for part in others:
            total += part.to(self._device)
        return total

"""The time that a decode step should take, from its bytes and its chain of exchanges. Nothing here is run or timed."""

from dataclasses import dataclass

from monokernel.bench.step_work import Span, Step
from monokernel.errors import NotEnoughMemoryError
from monokernel.memory import gigabytes
from monokernel.sharding import undivided_heads


@dataclass(frozen=True)
class Card:
    bandwidth: float  # of a plain read, in bytes a second
    memory: float
    workers: int = 132
    ring_bytes: int = 190_000  # of each worker


H100_READ = 3181e9  # measured; the data sheet says 3,350 GB/s
CARDS = {
    "h100": Card(H100_READ, 80 * 2**30),
    "h200": Card(H100_READ * 4800 / 3350, 141 * 2**30),  # the same share of its data sheet's figure
}


@dataclass(frozen=True)
class Costs:
    # Fitted to the prototype kernel's rates on one H100, which tests/test_projection.py holds.
    exchange_us: float = 1.9
    weights_per_us: float = 48_900  # that one worker unpacks and multiplies
    stream_share: float = 0.955  # of a plain read's bandwidth
    overlap: float = 3.25  # 1 would add the stream to the chain, and infinity would take the longer
    # Assumed. Kog reports an all-reduce under 3 microseconds, and a fence waits for one more trip over the same links.
    all_reduce_us: float = 3.0
    system_fence_us: float = 3.0


COSTS = Costs()


@dataclass(frozen=True)
class Projection:
    """Times are in microseconds a token. The stream runs beside the three parts of the chain, so they do not add up."""

    tokens_per_second: float
    step_us: float
    bytes_per_card: int  # of weights, KV entries and recurrent state
    stream_us: float
    exchanges_us: float
    arithmetic_us: float
    between_cards_us: float


def project(step: Step, card: Card, costs: Costs = COSTS) -> Projection:
    if complaint := undivided_heads(step.model, step.ranks):
        raise ValueError(
            f"the model cannot be split among {step.ranks} cards: {complaint}; choose a smaller --tensor-parallel"
        )
    spans = step.spans()
    _check_memory(step, spans, card)
    rate = card.bandwidth * costs.stream_share / 1e6
    vote = (step.ranks > 1) * (costs.all_reduce_us + costs.system_fence_us)
    total = vote + sum(_span_us(span, card, costs, rate) for span in spans)
    size = sum(_weight_bytes(span) + span.history_bytes for span in spans)
    return Projection(
        tokens_per_second=1e6 / total,
        step_us=total,
        bytes_per_card=size,
        stream_us=size / rate,
        exchanges_us=costs.exchange_us * sum(span.exchanges for span in spans),
        arithmetic_us=sum(_arithmetic_us(span, card, costs) for span in spans),
        between_cards_us=vote + costs.all_reduce_us * sum(span.all_reduces for span in spans),
    )


def _span_us(span: Span, card: Card, costs: Costs, rate: float) -> float:
    """`rate` is the stream's, in bytes a microsecond."""
    chain = span.exchanges * costs.exchange_us + span.all_reduces * costs.all_reduce_us
    chain += _arithmetic_us(span, card, costs)
    # An all-reduce and the exchange after it are the longest wait, and the stream stops once the rings are full.
    stall = max(0, costs.all_reduce_us + costs.exchange_us - card.workers * card.ring_bytes / rate)
    stream = _weight_bytes(span) / rate + span.all_reduces * stall
    # Polls queue behind weights, so the two slow each other most where they are about as long.
    overlapped: float = (stream**costs.overlap + chain**costs.overlap) ** (1 / costs.overlap)
    return overlapped + span.history_bytes / rate


def _weight_bytes(span: Span) -> int:
    return sum(matrix.read * matrix.nbytes for matrix in span.matrices)


def _arithmetic_us(span: Span, card: Card, costs: Costs) -> float:
    return sum(matrix.busiest_weights(card.workers) for matrix in span.matrices) / costs.weights_per_us


def _check_memory(step: Step, spans: list[Span], card: Card) -> None:
    held = 2 * step.model.vocabulary * step.model.hidden + sum(span.history_bytes for span in spans)
    held += sum(matrix.held * matrix.nbytes for span in spans for matrix in span.matrices)
    if held > card.memory:
        raise NotEnoughMemoryError(
            f"each card would hold {gigabytes(held)}, and has {gigabytes(card.memory)}; "
            "choose a larger --tensor-parallel or narrower --weights"
        )

"""A timeline in the Trace Event Format, which Perfetto and Chrome open."""

from typing import Any

from monokernel.profiling.timeline import Timeline

MOST_SPANS = 100_000


def trace(timeline: Timeline, title: str) -> dict[str, Any]:
    """As many steps as keep the file quick to open. Each stage is a slice, with its parts under it."""
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]
    for worker in range(timeline.workers):
        events.append(
            {"ph": "M", "pid": 1, "tid": worker + 1, "name": "thread_name", "args": {"name": f"worker {worker}"}}
        )

    origin = min(span.start for span in timeline.steps[0])

    def edge(phase: str, worker: int, time: float, **fields: Any) -> dict[str, Any]:
        return {"ph": phase, "pid": 1, "tid": worker + 1, "ts": round(time - origin, 3), **fields}

    for number, step in enumerate(timeline.steps[: max(MOST_SPANS // len(timeline.steps[0]), 1)]):
        for span in step:
            events.append(
                edge("B", span.worker, span.start, name=span.activity, args={"step": number, "layer": span.layer})
            )
            for part, start, length in span.pieces():
                events += [edge("B", span.worker, start, name=part), edge("E", span.worker, start + length)]
            events.append(edge("E", span.worker, span.end))
    return {"traceEvents": events, "displayTimeUnit": "ns"}

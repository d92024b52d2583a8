"""What HTTP adds: `python bench/http_overhead.py MODEL`, with the server extra.

The engine is replaced by a clock that releases 3,000 tokens a second, so the figures need no GPU and hold nothing but
the work around it: tokenising, detokenising, and the server. The client is another process.
"""

import json
import multiprocessing
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from http.client import HTTPConnection
from pydoc_data.topics import topics
from typing import Any

RATE, TOKENS, REPEATS = 3000, 1500, 7
CONVERSATION_TOKENS = 30_000
Times = tuple[float, float]  # to the first token, and from there to the last


def over_http(port: int, path: str, body: dict[str, Any]) -> Times:
    data, connection = json.dumps(body | {"stream": True}).encode(), HTTPConnection("127.0.0.1", port)
    start = time.perf_counter()
    connection.request("POST", path, data)
    events = (json.loads(line[6:]) for line in connection.getresponse() if line.startswith(b"data: {"))
    deltas = (event.get("choices", [event])[0].get("delta") for event in events)
    arrivals = [time.perf_counter() for delta in deltas if delta and delta != {"role": "assistant"}]
    return arrivals[0] - start, arrivals[-1] - arrivals[0]


def main() -> None:
    import monokernel
    from monokernel.flight import Token
    from monokernel.server.guard import Guard
    from monokernel.server.run import listen, make_server

    model = monokernel.load(sys.argv[1], device="cpu")
    model.max_context = 2 * CONVERSATION_TOKENS
    assert model.tokenizer is not None
    ids = model.tokenizer.encode("\n".join(topics.values()), verbose=False)

    def paced(job: Any) -> Iterator[list[Token]]:
        start, sent = time.perf_counter(), 0
        while sent < job.max_tokens:
            due = min(1 + int((time.perf_counter() - start) * RATE), job.max_tokens)
            if due > sent:
                yield [Token(token, True, []) for token in ids[sent:due]]
            sent = due
            time.sleep(max(start + sent / RATE - time.perf_counter(), 0))

    def in_process(messages: list[dict[str, str]]) -> Times:
        start = time.perf_counter()
        arrivals = [time.perf_counter() for _ in model.stream(messages, max_tokens=TOKENS)]
        return arrivals[0] - start, arrivals[-1] - arrivals[0]

    def report(label: str, run: Callable[[], Times]) -> None:
        first, rest = map(statistics.median, zip(*[run() for _ in range(1 + REPEATS)][1:], strict=True))
        print(f"{label:48}{(TOKENS - 1) / rest:>8,.0f} tokens/s, first in {1000 * first:.1f} ms")

    model.engine.generate = paced  # type: ignore[method-assign, assignment]
    listener, server = listen("127.0.0.1", 0), make_server(model, Guard(), 64)
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()

    turns = [model.tokenizer.decode(ids[at : at + 300]) for at in range(0, CONVERSATION_TOKENS, 300)]
    long = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:
        for name, history in {"short": [], "30,000 tokens": long}.items():

            def messages(history: list[dict[str, str]] = history) -> list[dict[str, str]]:
                return [*history, {"role": "user", "content": f"What is {time.time()}?"}]

            report(f"{name}, in process", lambda: in_process(messages()))
            for path, field in [("chat/completions", "messages"), ("messages", "messages"), ("responses", "input")]:

                def request(path: str = path, field: str = field) -> Times:
                    body = {field: messages(), "max_tokens": TOKENS, "max_output_tokens": TOKENS}
                    return client.submit(over_http, listener.getsockname()[1], f"/v1/{path}", body).result()

                report(f"{name}, /v1/{path}", request)


if __name__ == "__main__":
    main()

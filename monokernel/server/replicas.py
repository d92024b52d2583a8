"""Replicas of the server on Ray Serve, behind a router that keeps each conversation on one of them."""

import asyncio
import inspect
import json
import logging
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from ray import serve
from ray._common.tls_utils import add_port_to_grpc_server
from ray.exceptions import RayActorError
from ray.serve._private import replica as ray_replica
from ray.serve.config import RequestRouterConfig
from ray.serve.context import _get_global_client
from ray.util import get_node_ip_address
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

import monokernel
from monokernel.options import is_integer
from monokernel.server.affinity import conversation_of
from monokernel.server.api import HttpError
from monokernel.server.app import create_app, guarded_app, read_body
from monokernel.server.guard import Guard, check_exposure, choose_key
from monokernel.server.metrics import Metrics, logger
from monokernel.server.run import DRAIN_SECONDS, check_queue

HASH_RING = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
NEVER_FULL = 100_000  # Ray would queue without limit what a full replica should refuse with a 429
ATTEMPTS = 3
EVENT_SECONDS = 0.025  # between the events of a stream, since each costs three processes some work
TEXT_ARGUMENTS = ("model", "api_key", "revision", "draft")


def application(
    model: str | os.PathLike[str],
    replicas: int = 1,
    *,
    cpus: int = 1,
    api_key: str | None = None,
    no_api_key: bool = False,
    allow_host: str | Sequence[str] = (),
    max_queue: int = 64,
    **options: Any,
) -> serve.Application:
    """For serve.run(). `options` are those of monokernel.load()."""
    inspect.signature(monokernel.load).bind(model, **options)  # an unknown name fails here, not in each replica
    device, gpus = str(options.get("device", "auto")), options.get("tensor_parallel", 1)
    for name, count in {"replicas": replicas, "cpus": cpus, "tensor_parallel": gpus}.items():
        if not (is_integer(count) and count >= 1):
            raise ValueError(f"{name} must be a positive integer, not {count!r}")
    check_queue(max_queue, "max_queue")
    if not isinstance(no_api_key, bool):
        raise ValueError(f"no_api_key must be true or false, not {no_api_key!r}")
    if device not in ("auto", "cpu", "cuda"):
        raise ValueError(f'Ray chooses the GPUs: device must be "auto", "cpu" or "cuda", not {device!r}')
    common: dict[str, Any] = {
        "max_ongoing_requests": NEVER_FULL,
        "graceful_shutdown_timeout_s": DRAIN_SECONDS,
        "logging_config": {"enable_access_log": False},  # the app logs each request itself
    }
    pool = serve.deployment(
        Replica,
        num_replicas=replicas,
        ray_actor_options={"num_cpus": cpus, "num_gpus": 0 if device == "cpu" else gpus},
        request_router_config=RequestRouterConfig(request_router_class=HASH_RING),  # type: ignore[arg-type]
        **common,
    )
    router = serve.deployment(serve.ingress()(Router), name="Router", ray_actor_options={"num_cpus": 0}, **common)
    names = (allow_host,) if isinstance(allow_host, str) else tuple(allow_host)
    key = choose_key(api_key)
    bound: serve.Application = router.bind(pool.bind(model, options, max_queue), key, no_api_key, names)
    return bound


def app(arguments: dict[str, Any]) -> serve.Application:
    """For `serve run`, which gives every value as a string."""

    def parse(name: str, value: Any) -> Any:
        if isinstance(value, str) and name not in TEXT_ARGUMENTS:
            with suppress(ValueError):
                return json.loads(value.lower() if value in ("True", "False") else value)
        return value

    return application(**{name: parse(name, value) for name, value in arguments.items()})


class Replica:
    """One model, and the server's own app. Only the router calls it."""

    def __init__(self, model: str | os.PathLike[str], options: dict[str, Any], max_queue: int) -> None:
        _listen_only_on_the_node_address()
        logging.basicConfig(format="%(name)s: %(message)s")
        logger.setLevel(logging.INFO)
        self._name = serve.get_replica_context().replica_id.unique_id
        self._app = create_app(monokernel.load(model, **options), Guard(), max_queue)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The app's ASGI messages, as many at a time as are ready."""
        inbox, outbox = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        inbox.put_nowait({"type": "http.request", "body": body})

        async def send(message: Message) -> None:
            outbox.put_nowait(message)
            if message.get("more_body"):
                await asyncio.sleep(EVENT_SECONDS)  # the model goes on, and the app merges what it makes meanwhile

        task = asyncio.create_task(self._app(scope, inbox.get, send))
        task.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while True:
                ready = [await outbox.get(), *(outbox.get_nowait() for _ in range(outbox.qsize()))]
                messages = [message for message in ready if message]
                if messages and "headers" in messages[0]:
                    messages[0]["headers"] = [*messages[0]["headers"], (b"x-monokernel-replica", self._name.encode())]
                yield messages
                if ready[-1] is None:
                    break
            await task
        finally:
            task.cancel()

    async def metrics(self) -> tuple[str, bytes]:
        parts = [one.get("body", b"") async for some in self.answer(_scope("GET", "/metrics"), b"") for one in some]
        return self._name, b"".join(parts)


def _scope(method: str, path: str, headers: Iterable[tuple[bytes, bytes]] = ()) -> Scope:
    """A request that the router has admitted. The key goes no further."""
    kept = [(b"host", b"localhost"), *(header for header in headers if header[0] == b"anthropic-version")]
    return {"type": "http", "method": method, "path": path, "query_string": b"", "headers": kept}


class Router:
    """Applies the guard and the body limit, then passes the request on."""

    def __init__(self, pool: Any, key: str | None, no_api_key: bool, names: tuple[str, ...]) -> None:
        host = _listening_host()
        check_exposure(host, key, no_api_key, "api_key, or no_api_key")
        _listen_only_on_the_node_address()
        self._pool, self._guard = pool, Guard(host, key, names)

    def __serve_build_asgi_app__(self) -> FastAPI:
        refusals = Metrics()
        front = guarded_app(self._guard, refusals)

        @front.get("/metrics")
        async def exposition() -> Response:
            answers = await self._pool.broadcast("metrics").results_async(return_exceptions=True)
            sources = [("router", refusals.exposition()), *(one for one in answers if isinstance(one, tuple))]
            return Response(generate_latest(Labelled(sources)), media_type=CONTENT_TYPE_LATEST)

        @front.api_route("/{path:path}", methods=["GET", "HEAD", "POST"])
        async def forward(request: Request) -> Response:
            body = await read_body(request)
            session = request.headers.get("x-session-id") or conversation_of(body) or ""
            handle = self._pool.options(method_name="answer", stream=True, session_id=session)
            scope = _scope(request.method, request.scope["path"], request.headers.raw)
            return Forwarded(handle, scope, body)

        return front


def _listening_host() -> str:
    """Serve's own setting, which the application cannot choose. Ray has no public call for it."""
    client = _get_global_client()
    assert client
    return str(client.http_config.host)


def _listen_only_on_the_node_address() -> None:
    """After the constructor, Serve opens a port that takes calls past the guard. It would be on every interface."""
    host = get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    vars(ray_replica)["add_port_to_grpc_server"] = lambda server, _: add_port_to_grpc_server(server, address)


class Forwarded(Response):
    """A replica's answer. Ray cancels this call when the client leaves."""

    def __init__(self, handle: Any, scope: Scope, body: bytes) -> None:
        self.background = None
        self._handle, self._scope, self._body = handle, scope, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for _ in range(ATTEMPTS):
            answer, begun = self._handle.remote(self._scope, self._body), False
            try:
                async for messages in answer:
                    for message in messages:
                        begun = True
                        await send(message)
                return
            except RayActorError:
                if begun:  # the connection breaks, so that the client cannot take half an answer for a whole one
                    raise
            except asyncio.CancelledError:
                answer.cancel()
                raise
        raise HttpError(503, f"{ATTEMPTS} replicas in turn stopped before they answered")


class Labelled:
    """A Prometheus collector: the metrics of several sources, told apart by the label `replica`."""

    def __init__(self, sources: list[tuple[str, bytes]]) -> None:
        self._sources = sources

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for name, text in self._sources:
            for family in text_string_to_metric_families(text.decode()):
                merged = families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                merged.samples += [one._replace(labels=one.labels | {"replica": name}) for one in family.samples]
        yield from families.values()

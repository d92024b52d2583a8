"""The routes."""

import time
from collections.abc import Awaitable, Callable
from importlib import resources

from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from monokernel._core import MAX_REQUESTS
from monokernel.model import Model
from monokernel.options import Settings, check_options
from monokernel.server.anthropic import Messages
from monokernel.server.api import Api, HttpError, Json
from monokernel.server.exchange import CLIENT_LEFT, Exchange, json_response
from monokernel.server.guard import Guard
from monokernel.server.metrics import Metrics
from monokernel.server.openai_chat import Chat
from monokernel.server.openai_responses import Responses
from monokernel.server.openai_text import Text

MOST_BODY_BYTES = 32 * 2**20
APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Text,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}
PAGE_POLICY = (
    "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'"
)


def guarded_app(guard: Guard, metrics: Metrics) -> FastAPI:
    """No routes yet. Each will be behind the guard, and refuse in the shape of its API."""

    async def admit(request: Request) -> None:
        guard.check(request.scope["path"], request.headers)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])

    @app.exception_handler(HttpError)
    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: Exception) -> Response:
        refusal = (
            HttpError(error.status_code, error.detail) if isinstance(error, HTTPException) else HttpError.of(error)
        )
        path = request.scope["path"]
        metrics.record(path if path in APIS else "other", refusal.status, 0)
        shape = Messages if path.startswith("/v1/messages") or "anthropic-version" in request.headers else Api
        return json_response(shape.error_body(refusal), refusal.status)

    return app


def create_app(model: Model, guard: Guard, max_queue: int) -> FastAPI:
    metrics, started, in_progress = Metrics(), int(time.time()), set[Exchange]()
    metrics.in_progress.set_function(lambda: len(in_progress))
    page = resources.files("monokernel.server").joinpath("playground.html").read_text(encoding="utf-8")
    app = guarded_app(guard, metrics)

    def generating(path: str) -> Callable[[Request], Awaitable[Response]]:
        async def generate(request: Request) -> Response:
            start, body = time.perf_counter(), await read_body(request)
            if len(in_progress) >= MAX_REQUESTS + max_queue:
                raise HttpError(429, f"{MAX_REQUESTS} requests are running and {max_queue} are waiting")

            def done(exchange: Exchange) -> None:
                in_progress.remove(exchange)
                metrics.record(
                    path,
                    exchange.status,
                    time.perf_counter() - start,
                    exchange.chunks[-1].stats if exchange.chunks else None,
                )
                if exchange.fault and exchange.status == 500:
                    metrics.record_fault(exchange.fault, str(HttpError.of(exchange.fault)))

            in_progress.add(exchange := Exchange(model, APIS[path], body, done))
            return exchange

        return generate

    for path in APIS:
        app.post(path)(generating(path))

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Json:
        def count(body: bytes) -> int:
            api = Messages(body, model)
            return len(model.encode(api.prompt, Settings(**check_options(api.options)))[0])

        try:
            return {"input_tokens": await run_in_threadpool(count, await read_body(request))}
        except (ValueError, TypeError) as error:
            raise HttpError.of(error) from error

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Json:
        """In the shapes of both OpenAI and Anthropic."""
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(started))
        fields = {"id": model.name, "object": "model", "created": started, "owned_by": "monokernel"}
        return fields | {
            "type": "model",
            "display_name": model.name,
            "created_at": when,
            "max_model_len": model.max_context,
        }

    @app.get("/v1/models")
    async def list_models() -> Json:
        listed = {"object": "list", "data": [await describe_model(model.name)]}
        return listed | {"has_more": False, "first_id": model.name, "last_id": model.name}

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def exposition() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def playground() -> Response:
        return HTMLResponse(page, headers={"content-security-policy": PAGE_POLICY})

    return app


async def read_body(request: Request) -> bytes:
    too_large = HttpError(413, f"the body is larger than {MOST_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > MOST_BODY_BYTES:
                raise too_large
    except ClientDisconnect as error:
        raise HttpError(CLIENT_LEFT, "the client left") from error
    return bytes(body).removeprefix(b"\xef\xbb\xbf")

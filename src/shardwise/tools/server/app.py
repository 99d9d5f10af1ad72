"""The routes, and who may use them."""

import ipaddress
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from shardwise.base.errors import Error
from shardwise.tools.server.exchange import Exchange, Exchanges
from shardwise.tools.server.protocol import Body, ChatBody, CompletionBody, Refusal

LARGEST_BODY = 2**25


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def make_app(exchanges: Exchanges, api_key: str | None) -> FastAPI:
    service, metrics, name = exchanges.service, exchanges.metrics, exchanges.name
    app, model = (
        FastAPI(openapi_url=None),
        {"id": name, "object": "model", "created": int(time.time()), "owned_by": "shardwise"},
    )

    async def admit(request: Request) -> None:
        """Without a key, a web page could reach the server under a name of its own that leads to this machine."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if not api_key and not is_loopback(request.url.hostname or ""):
            raise Refusal(
                403, "without an API key, the server answers only to `localhost`; start it with --api-key"
            )
        if api_key and not (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), api_key.encode())
        ):
            raise Refusal(401, "the API key is missing or wrong", "invalid_api_key")

    def check_name(given: str) -> None:
        if given != name:
            raise Refusal(404, f"this server has only the model {name!r}", "model_not_found", "model")

    async def answer(request: Request, kind: type[Body]) -> Response:
        service.check_room(1)
        body = await run_in_threadpool(_parsed, await _read(request), kind)
        check_name(body.model)
        exchange = await run_in_threadpool(exchanges.prepare, body)
        exchanges.begin(exchange, request.receive)
        if body.stream:
            metrics.responses.labels(200).inc()
            return StreamingResponse(
                _events(exchange), media_type="text/event-stream", headers={"Cache-Control": "no-cache"}
            )
        whole = await exchange.whole()
        metrics.responses.labels(200).inc()
        return _as_json(whole)

    @app.post("/v1/chat/completions", dependencies=[Depends(admit)])
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.post("/v1/completions", dependencies=[Depends(admit)])
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionBody)

    @app.get("/v1/models", dependencies=[Depends(admit)])
    async def models() -> Response:
        return _as_json({"object": "list", "data": [model | {"max_model_len": service.longest}]})

    @app.get("/v1/models/{given:path}", dependencies=[Depends(admit)])
    async def one_model(given: str) -> Response:
        check_name(given)
        return _as_json(model)

    @app.get("/metrics", dependencies=[Depends(admit)])
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        return _as_json({"status": "failed" if service.fault else "ok"}, 503 if service.fault else 200)

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, error.detail)
        elif isinstance(error, Error | ClientDisconnect):
            error = Refusal(400, str(error))
        refusal = error if isinstance(error, Refusal) else Refusal(500, "the server failed; see its log")
        metrics.responses.labels(refusal.status).inc()
        return _as_json(refusal.body, refusal.status)

    for failure in (Refusal, Error, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(failure, refuse)
    return app


def _as_json(item: Any, status: int = 200) -> Response:
    return Response(json.dumps(item), status, media_type="application/json")


async def _read(request: Request) -> bytes:
    if request.headers.get("origin") and "json" not in request.headers.get("content-type", ""):
        raise Refusal(
            415, "a web page must send its request as application/json"
        )  # so that its browser asks first
    data, too_large = bytearray(), Refusal(413, f"a request may have at most {LARGEST_BODY >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    async for chunk in request.stream():
        data += chunk
        if len(data) > LARGEST_BODY:
            raise too_large
    return bytes(data)


def _parsed(data: bytes, kind: type[Body]) -> Body:
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
        place = ".".join(map(str, fault["loc"]))[:200]
        problem = "this server does not support it" if fault["type"] == "extra_forbidden" else fault["msg"]
        raise Refusal(400, f"{place or 'the request'}: {problem}", param=place or None) from None


async def _events(exchange: Exchange) -> AsyncIterator[str]:
    try:
        async for chunks in exchange.chunks():
            yield "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"

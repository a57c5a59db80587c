"""The routes."""

import mimetypes
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from lazulite.serve.errors import ApiError
from lazulite.serve.exchange import Exchange, Handler, Uploads
from lazulite.serve.guards import Access, guarded
from lazulite.serve.protocols.chat import ChatBody
from lazulite.serve.protocols.completions import CompletionBody
from lazulite.serve.protocols.encoding import EmbeddingBody, RerankBody
from lazulite.serve.protocols.listing import described, listed
from lazulite.serve.protocols.messages import MessageBody
from lazulite.serve.protocols.responses import ResponseBody
from lazulite.serve.service import Service
from lazulite.serve.wire import json_response

PAGE = Path(__file__).with_name("page")

_PAGE_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def make_app(service: Service, access: Access) -> ASGIApp:
    """The ASGI app of a server."""

    async def health(request: Request) -> Response:
        service.ready()
        if service.is_draining:
            raise ApiError(503, "The server is shutting down.")
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(request: Request) -> Response:
        return json_response(listed(service.ready()))

    async def model(request: Request) -> Response:
        return json_response(described(service.ready(), request.path_params["name"]))

    handlers: dict[str, Handler] = {
        "/v1/chat/completions": partial(service.generate, ChatBody),
        "/v1/completions": partial(service.generate, CompletionBody),
        "/v1/responses": partial(service.generate, ResponseBody),
        "/v1/messages": partial(service.generate, MessageBody),
        "/v1/messages/count_tokens": service.count_tokens,
        "/v1/embeddings": partial(service.encode, EmbeddingBody),
        "/v1/rerank": partial(service.encode, RerankBody),
    }
    uploads = Uploads()
    public = [Route("/health", health), *_page_routes()]
    routes = [
        *(Route(path, Exchange(run, uploads), methods=["POST"]) for path, run in handlers.items()),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route("/metrics", metrics),
        *public,
    ]
    app = Starlette(routes=routes, exception_handlers={ApiError: _refuse, HTTPException: _refuse})
    app.router.redirect_slashes = False
    safe = guarded(app, access, {route.path for route in public})
    return service.metrics.counting(safe, {route.path for route in routes})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response(request.scope)
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
    response = ApiError(error.status_code, message).response(request.scope)
    response.headers.update(error.headers or {})
    return response


def _page_routes() -> list[Route]:
    """Each file is read once, so no request's path ever reaches the file system."""
    files = {f"/{file.name}": file for file in sorted(PAGE.glob("*.*"))}
    if "/index.html" in files:
        files["/"] = files["/index.html"]
    kinds = mimetypes.MimeTypes()
    return [
        Route(path, partial(_static, file.read_bytes(), kinds.guess_type(file.name)[0]))
        for path, file in files.items()
    ]


async def _static(content: bytes, kind: str | None, request: Request) -> Response:
    return Response(content, headers=_PAGE_HEADERS, media_type=kind)

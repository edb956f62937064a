"""The routes, behind the checks that every request passes."""

import hmac

from aiohttp import web
from aiohttp.typedefs import Handler

from nybble.serve import control_api
from nybble.serve.chat_api import ChatExchange
from nybble.serve.completions_api import CompletionExchange
from nybble.serve.errors import ApiError, as_api_error
from nybble.serve.exchange import handler
from nybble.serve.generate_api import GenerateExchange
from nybble.serve.server import SERVER, Server

HEARD = web.AppKey("heard", set[object])  # the connections that have begun a request
_OPEN = ("/health", "/ready", "/health_generate")
_WHILE_DRAINING = ("/metrics", "/abort_request")


def make_app(server: Server) -> web.Application:
    app = web.Application(middlewares=[_guard], client_max_size=server.options.max_body_bytes)
    app[SERVER], app[HEARD] = server, set()
    app.router.add_post("/v1/chat/completions", handler(ChatExchange))
    app.router.add_post("/v1/completions", handler(CompletionExchange))
    for method in ("POST", "PUT"):
        app.router.add_route(method, "/generate", handler(GenerateExchange))
    app.add_routes(control_api.routes)
    return app


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    server = request.app[SERVER]
    request.app[HEARD].add(request.protocol)
    server.answering += 1
    try:
        _admit(server, request)
        return await handler(request)
    except web.HTTPException as error:
        message = f"{request.method} {request.path:.80}: {error.reason.lower()}"
        return ApiError(message, error.status).response()
    except ConnectionError:
        return ApiError("the connection closed before the request was whole").response()
    except Exception as error:
        return as_api_error(error).response()
    finally:
        server.answering -= 1


def _admit(server: Server, request: web.Request) -> None:
    key = server.options.api_key
    if key and request.path not in _OPEN:
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = hmac.compare_digest(*(t.encode(errors="surrogateescape") for t in (given, key)))
        if scheme.lower() != "bearer" or not matches:
            message = "send the API key as 'Authorization: Bearer KEY'"
            raise ApiError(message, 401, code="invalid_api_key")
    # Any web page can make its reader's browser post to loopback, and browsers say so.
    if not key and "Origin" in request.headers and not request.path.startswith("/v1/"):
        raise ApiError("a request from a web page needs a server that has an --api-key", 403)
    if server.draining and request.path not in _WHILE_DRAINING:
        raise ApiError("the server is shutting down", 503)

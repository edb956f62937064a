"""The routes that describe and steer the server."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import asdict

from aiohttp import web

from nybble import _core
from nybble.files import read_object
from nybble.serve.errors import ApiError, as_api_error
from nybble.serve.fields import Fields, read_fields
from nybble.serve.openai_api import Json
from nybble.serve.server import SERVER, Budget, Server
from nybble.serve.settings import Settings

routes = web.RouteTableDef()
_STARTED = int(time.time())


@routes.get("/health")
@routes.get("/ready")
async def health(_request: web.Request) -> web.Response:
    return web.Response()


@routes.get("/health_generate")
async def health_generate(request: web.Request) -> web.Response:
    """An idle engine must write a token. A busy one is the watchdog's to judge."""
    server = request.app[SERVER]
    if not server.dispatcher and not server.service.stats()["paused"]:
        choices = server.choices([0], Settings(Fields({"seed": 0}), 1), Budget())
        try:
            with server.dispatcher.run(choices, time.monotonic(), streamed=False) as job:
                await job.wait()
        except ApiError as error:
            raise ApiError("the engine failed to write a token", 503) from error
    return web.Response()


@routes.get("/metrics")
async def metrics(request: web.Request) -> web.Response:
    headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
    return web.Response(body=request.app[SERVER].metrics.render(), headers=headers)


def _model_cards(server: Server) -> list[Json]:
    card = {"object": "model", "created": _STARTED, "owned_by": "nybble"}
    length = {"max_model_len": server.service.context_length}
    names: list[tuple[str, str, str | None]] = [(server.name, server.name, None)]
    names += [(name, folder, server.name) for name, folder in server.adapters.folders.items()]
    return [{"id": name, **card, "root": root, "parent": up, **length} for name, root, up in names]


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": _model_cards(request.app[SERVER])})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    for card in _model_cards(request.app[SERVER]):
        if card["id"] == name:
            return web.json_response(card)
    raise ApiError(f"no model is named {name!r:.80}", 404, param="model", code="model_not_found")


@routes.get("/model_info")
@routes.get("/get_model_info")
async def model_info(request: web.Request) -> web.Response:
    server = request.app[SERVER]
    config = read_object(server.model.folder / "config.json")
    info = {
        **dict.fromkeys(("model_path", "tokenizer_path"), server.model.name),
        **{name: config.get(name) for name in ("model_type", "architectures")},
        **dict.fromkeys(("has_image_understanding", "has_audio_understanding"), False),
        "served_model_name": server.name,
        "is_generation": True,
        "checkpoint_digest": await asyncio.to_thread(lambda: server.checkpoint_digest),
        "weight_version": server.weight_version,
    }
    return web.json_response(info)


@routes.get("/server_info")
@routes.get("/get_server_info")
async def server_info(request: web.Request) -> web.Response:
    server = request.app[SERVER]
    stats = server.service.stats()
    info = asdict(server.options) | {
        "api_key": None,
        "seed": server.seed,
        "model_path": server.model.name,
        "served_model_name": server.name,
        "weight_version": server.weight_version,
        "device": server.model.core.device,
        "context_length": server.service.context_length,
        "max_req_input_len": server.service.context_length - 1,
        "max_total_num_tokens": stats["cache_tokens"],
        **server.layout,
        "internal_states": [stats],
        "version": _core.__version__,
    }
    if server.model.has_tokenizer:
        form = server.reply_format()
        info |= {"reasoning_parser": form.reasoning, "tool_call_parser": form.tool_calls}
    return web.json_response(info)


@routes.post("/tokenize")
@routes.post("/v1/tokenize")
async def tokenize(request: web.Request) -> web.Response:
    server, fields = request.app[SERVER], await read_fields(request)
    text, special = fields.required("prompt", str), fields.flag("add_special_tokens", True)
    fields.take("model")
    fields.finish()
    tokens = await asyncio.to_thread(server.model.chat.encode, text, special=special)
    length = server.service.context_length
    return web.json_response({"tokens": tokens, "count": len(tokens), "max_model_len": length})


@routes.post("/detokenize")
@routes.post("/v1/detokenize")
async def detokenize(request: web.Request) -> web.Response:
    server, fields = request.app[SERVER], await read_fields(request)
    given, skip = fields.required("tokens", list), fields.flag("skip_special_tokens", True)
    fields.take("model")
    fields.finish()

    def decode() -> str:
        tokens = server.model.checked_tokens(given, "tokens")
        return str(server.model.chat.tokenizer.decode(tokens, skip_special_tokens=skip))

    return web.json_response({"text": await asyncio.to_thread(decode)})


@routes.post("/load_lora_adapter")
async def load_adapter(request: web.Request) -> web.Response:
    server, fields = request.app[SERVER], await read_fields(request)
    name, path = fields.required("lora_name", str), fields.required("lora_path", str)
    fields.flag("pinned")  # No adapter is ever evicted.
    fields.finish()
    return await _change_adapters(server, server.adapters.load(name, path))


@routes.post("/upload_lora_adapter")
async def upload_adapter(request: web.Request) -> web.Response:
    server = request.app[SERVER]
    return await _change_adapters(server, server.adapters.upload(request))


@routes.post("/unload_lora_adapter")
async def unload_adapter(request: web.Request) -> web.Response:
    server, fields = request.app[SERVER], await read_fields(request)
    name = fields.required("lora_name", str)
    fields.finish()
    return await _change_adapters(server, server.adapters.unload(name))


async def _change_adapters(server: Server, change: Awaitable[None]) -> web.Response:
    async def attempt() -> web.Response:
        status, result = 200, dict[str, object](success=True, error_message="")
        try:
            await change
        except Exception as cause:
            error = as_api_error(cause)
            status, result = error.status, {"success": False, "error_message": str(error)}
            result |= error.body
        result["loaded_adapters"] = dict(server.adapters.folders)
        return web.json_response(result, status=status)

    return await asyncio.shield(attempt())  # It ends even if the client goes.


@routes.get("/flush_cache")
@routes.post("/flush_cache")
async def flush_cache(request: web.Request) -> web.Response:
    server = request.app[SERVER]
    if server.dispatcher and not server.service.stats()["paused"]:
        raise ApiError("the cache is not flushed while requests run; wait, or pause first")
    await asyncio.to_thread(server.service.flush_cache)
    return web.Response(text="Cache flushed.\n")


@routes.post("/abort_request")
async def abort_request(request: web.Request) -> web.Response:
    fields = await read_fields(request)
    name, everything = fields.optional("rid", str), fields.flag("abort_all")
    fields.finish()
    if not name and not everything:
        raise ApiError("give a rid, or abort_all", param="rid")
    request.app[SERVER].dispatcher.abort(None if everything else name)
    return web.Response()


@routes.post("/pause_generation")
async def pause_generation(request: web.Request) -> web.Response:
    server, fields = request.app[SERVER], await read_fields(request)
    mode = fields.one_of("mode", ("abort", "retract", "in_place"), "abort")
    fields.finish()
    await asyncio.to_thread(server.service.pause)
    if mode == "abort":
        server.dispatcher.abort()
    return web.json_response({"message": "Generation is paused.", "status": "ok"})


@routes.post("/continue_generation")
async def continue_generation(request: web.Request) -> web.Response:
    await asyncio.to_thread(request.app[SERVER].service.resume)
    return web.json_response({"message": "Generation continues.", "status": "ok"})


@routes.post("/update_weight_version")
async def update_weight_version(request: web.Request) -> web.Response:
    server, fields = request.app[SERVER], await read_fields(request)
    version, aborts = fields.required("new_version", str), fields.flag("abort_all_requests", True)
    fields.finish()
    if aborts:
        server.dispatcher.abort()
    server.weight_version = version
    return web.json_response({"success": True, "message": "", "new_version": version})


@routes.post("/{name:update_weights_.*|.*_weight_update|.*_weights_.*_group}")
@routes.post("/{name:.*_memory_occupation|load_lora_adapter_.*}")
async def not_offered(request: web.Request) -> web.Response:
    advice = "the base weights stay as loaded; use /load_lora_adapter or /upload_lora_adapter"
    raise ApiError(f"{request.path:.80} is not supported: {advice}", 501)

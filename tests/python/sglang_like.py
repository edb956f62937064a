"""A stand-in for SGLang, in front of a nybble server: its routes, and none of nybble's own.

It follows the source of SGLang 1.0.1, and is not SGLang.
"""

import base64
import http.server
import io
import json
import pickle
import pickletools
import threading
from contextlib import contextmanager

from tiny import write_json


def _storage_values(data):
    """They follow five pickles and a count."""
    stream = io.BytesIO(data)
    for _ in range(5):
        list(pickletools.genops(stream))
    return stream.read()[8:]


class _Unpickler(pickle.Unpickler):
    """Gives each tensor as its bytes, type and shape, with no torch. SGLang allows these names."""

    def find_class(self, module, name):
        return {
            "collections.OrderedDict": dict,
            "torch.storage._load_from_bytes": _storage_values,
            "torch._utils._rebuild_tensor_v2": lambda data, _, shape, *rest: (data, "F32", shape),
        }[f"{module}.{name}"]


def _write_adapter(folder, config, serialized):
    tensors = _Unpickler(io.BytesIO(base64.b64decode(serialized, validate=True))).load()
    header, data = {}, b""
    for name, (values, dtype, shape) in tensors.items():
        span = [len(data), len(data) + len(values)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": span}
        data += values
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + data
    )
    write_json(folder / "adapter_config.json", config)


@contextmanager
def sglang_like(client, scratch, *, older=False):
    """Gives its URL. `older` takes one copy of an adapter, as earlier releases do."""

    def load(body):
        field = "serialized_tensors" if older else "serialized_named_tensors"
        if field not in body:
            return 400, {"message": f"Field required: {field}"}
        [serialized] = [body[field]] if older else set(body[field])
        assert older or (len(body[field]) == 4 and body["pinned"])
        folder = scratch / body["lora_name"]
        _write_adapter(folder, body["config_dict"], serialized)
        return client.call(
            "/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)}
        )

    def answer(path, body):
        if path == "/model_info":
            return 200, {"model_path": "theirs", "is_generation": True}
        if path == "/server_info":
            return 200, {"tp_size": 2, "pp_size": 2} | ({} if older else {"attn_dp_size": 2})
        if path == "/load_lora_adapter_from_tensors":
            return load(body)
        if path == "/upload_lora_adapter" or "raw_seed" in json.dumps(body):
            return 400, {}
        return client.call(path, body)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            status, result = answer(self.path, body)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(result).encode())

        def do_POST(self):
            data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            while "Transfer-Encoding" in self.headers:
                size = int(self.rfile.readline(), 16)
                data += self.rfile.read(size + 2)[:size]
                if not size:
                    break
            self.do_GET(json.loads(data))

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

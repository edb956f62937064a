"""Downloads by huggingface_hub itself, from a small hub on loopback."""

import functools
import hashlib
import http.server
import json
import threading
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest

import nybble
from nybble import Error
from nybble.files import find_checkpoint

OLD, NEW = "a" * 40, "b" * 40
SHARD = "model-00001-of-00001.safetensors"


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    """Has owner/model, whose branch moves to the next of `heads` whenever it is asked for."""
    files = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    files[SHARD] = files.pop("model.safetensors")
    index = {"metadata": {"total_size": len(files[SHARD])}, "weight_map": {"lm_head.weight": SHARD}}
    files["model.safetensors.index.json"] = json.dumps(index).encode()
    files["original/consolidated.safetensors"] = files["pytorch_model.bin"] = b"unwanted"
    state = SimpleNamespace(heads=[OLD], fetched=[], gated=False, files=files)

    def answer(method, parts):
        if "model" not in parts:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if "tree" in parts:
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            return 200, {}, json.dumps(tree).encode()
        if parts[0] == "api":
            commit = parts[-1]
            if commit not in (OLD, NEW):
                commit = state.heads.pop(0) if len(state.heads) > 1 else state.heads[0]
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": "o/m", "sha": commit, "siblings": siblings}).encode()
        if state.gated:
            return 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Please log in."}, b""
        name = "/".join(parts[4:])
        state.fetched += [name] * (method == "GET")
        digest = hashlib.sha256(files[name]).hexdigest()
        return 200, {"X-Repo-Commit": parts[3], "ETag": f'"{digest}"'}, files[name]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.command, urlsplit(self.path).path.split("/")[1:])
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download = functools.partial(
            huggingface_hub.snapshot_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr("huggingface_hub.snapshot_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        state.download = download
        yield state
        server.shutdown()


def test_all_files_are_of_one_commit_and_serve_offline(hub):
    hub.heads = [OLD, NEW]
    folder = find_checkpoint("owner/model")
    assert folder.name == OLD
    assert {"config.json", SHARD} <= {file.name for file in folder.iterdir()} == set(hub.fetched)
    assert b"unwanted" not in [hub.files[name] for name in hub.fetched]
    hub.download.keywords["local_files_only"] = True
    assert find_checkpoint("owner/model") == folder


def test_a_blob_in_the_shared_store_needs_no_more_disk(hub, tmp_path, monkeypatch):
    blobs = find_checkpoint("owner/model", weights=False).parent.parent / "blobs"
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(Error, match="more of disk"):
        find_checkpoint("owner/model")
    (tmp_path / "shared").write_bytes(hub.files[SHARD])
    (blobs / hashlib.sha256(hub.files[SHARD]).hexdigest()).symlink_to(tmp_path / "shared")
    assert (find_checkpoint("owner/model") / SHARD).read_bytes() == hub.files[SHARD]
    assert SHARD not in hub.fetched


@pytest.mark.parametrize(
    "job",
    [
        lambda name, data, out: nybble.quantize(name, out, data),
        lambda name, data, out: nybble.prune(name, out, 2, data),
        lambda name, data, out: nybble.merge(name, "adapter", out, data),
        lambda name, data, out: nybble.distill(name, name, data, out),
    ],
    ids=["quantize", "prune", "merge", "distill"],
)
def test_bad_data_is_named_before_the_weights_are_fetched(hub, tmp_path, job):
    with pytest.raises(Error, match="holds 999"):
        job("owner/model", [{"input_ids": [1, 999]}], tmp_path / "out")
    assert SHARD not in hub.fetched


def test_caching_a_teacher_fetches_no_weights_of_the_student(hub, checkpoint, tmp_path):
    rows = [{"input_ids": [1, token]} for token in range(4)]
    nybble.cache_teacher("owner/model", checkpoint, rows, tmp_path / "logits", threads=1)
    assert (tmp_path / "logits").exists()
    assert SHARD not in hub.fetched


def test_a_missing_or_gated_model_is_explained(hub):
    with pytest.raises(Error, match=r"owner/absent: no such folder.*Repository Not Found"):
        find_checkpoint("owner/absent")
    hub.gated = True
    with pytest.raises(Error, match=r"gated repo.*Please log in"):
        find_checkpoint("owner/model")

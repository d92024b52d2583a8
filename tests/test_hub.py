"""Downloads, against a small stand-in for the Hub on the loopback address."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest
from transformers import AutoModelForCausalLM

COMMIT = "0123456789abcdef0123456789abcdef01234567"
# huggingface_hub reads its address at import, so this runs in a process of its own.
SCRIPT = """
import sys, monokernel
for name in sys.argv[1:]:
    try:
        print(monokernel.generate(name, "hello", max_tokens=3, ignore_eos=True, device="cpu").token_ids)
    except monokernel.CheckpointError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlparse(self.path).path, self.server.files
        if "/absent" in path:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": self.tag(data)} for name, data in files.items()
            ]
            return self.reply(200, json.dumps(listing).encode())
        if path.startswith("/api/"):
            info = {"id": "lab/open", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if "/gated/" in path:
            return self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        name = path.rpartition("/")[2]
        self.server.fetched.add(name)
        return self.reply(200, files[name], {"ETag": self.tag(files[name]), "X-Repo-Commit": COMMIT})

    do_HEAD = do_GET

    def tag(self, data):
        return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()

    def reply(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(folder):
    weights = AutoModelForCausalLM.from_pretrained(folder)
    weights.save_pretrained(folder, max_shard_size="150KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.needed = {path.name: path.read_bytes() for path in folder.iterdir()}
    server.files = server.needed | dict.fromkeys(["consolidated.safetensors", "pytorch_model.bin", "vocab.json"], b"?")
    server.fetched = set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_downloads_errors_and_offline_use(hub, tmp_path):
    def run(*names):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        command = [sys.executable, "-c", SCRIPT, *names]
        return subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.splitlines()

    reply, gated, absent = run("lab/open", "lab/gated", "lab/absent")
    assert len(json.loads(reply)) == 3
    assert hub.fetched == hub.needed.keys()
    assert "https://huggingface.co/lab/gated" in gated
    assert "hf auth login" in gated
    assert "'lab/absent' is neither a folder nor a model" in absent

    hub.shutdown()
    hub.server_close()
    offline, never_seen = run("lab/open", "lab/other")
    assert offline == reply
    assert "'lab/other' is not a folder, and could not be fetched" in never_seen

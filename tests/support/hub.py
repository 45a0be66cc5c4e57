"""A Hugging Face hub on the loopback, with the few endpoints that a download uses."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "x" * 34
STEPS = ("info", "listing", "range", "head", "download")  # the kinds of request


class Hub:
    def __init__(self, cache):
        self.repositories, self.gated, self.cache = {}, set(), cache
        self.sent = 0  # bytes of files
        self.cuts = 0  # so many answers break off half way
        self.ranges, self.status = True, None
        self.seen = []  # each request's step and token
        self.refusals = {step: [] for step in STEPS}  # a status and headers for each of its next requests
        self.stalls, self.closing = set(), threading.Event()  # the steps that get no answer
        self.storage = None  # another Hub, to which files are redirected

    def publish(self, name, files):
        """`files` maps names to paths or bytes."""
        contents = {file: data if isinstance(data, bytes) else data.read_bytes() for file, data in files.items()}
        self.repositories[name] = contents

    @property
    def env(self):
        unset = ("LLAMA_CACHE", "MODEL_ENDPOINT", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE")
        return dict.fromkeys(unset, "") | {
            "HF_TOKEN_PATH": self.cache.parent / "token",
            "HF_ENDPOINT": self.address,
            "HF_HOME": self.cache.parent,
            "HF_HUB_CACHE": self.cache,
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }


def _commit(files):
    return hashlib.sha1(repr({name: _digest(data) for name, data in files.items()}).encode()).hexdigest()


def _digest(data):
    return hashlib.sha256(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        api, name, rest = re.fullmatch(r"(/api/models)?/([^/]+/[^/]+)(.*)", path).groups()
        files = hub.repositories.get(name)
        of_file = "head" if self.command == "HEAD" else "range" if "Range" in self.headers else "download"
        step = of_file if not api else "listing" if rest.startswith("/tree/") else "info"
        hub.seen.append((step, self.headers.get("Authorization", "").removeprefix("Bearer ") or None))
        if step in hub.stalls:
            hub.closing.wait()
        elif hub.refusals[step]:
            self.answer(*hub.refusals[step].pop(0))
        elif hub.status:
            self.answer(hub.status)
        elif files is None:
            self.answer(401, {"X-Error-Code": "RepoNotFound"})
        elif step == "listing":
            listing = [
                {"type": "file", "path": file, "size": len(data), "oid": _digest(data)} for file, data in files.items()
            ]
            self.answer(200, body=json.dumps(listing).encode())
        elif api:
            branches = [{"name": "main", "ref": "refs/heads/main", "targetCommit": _commit(files)}]
            self.answer(200, body=json.dumps({"id": name, "sha": _commit(files), "branches": branches}).encode())
        elif name in hub.gated and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.answer(401, {"X-Error-Code": "GatedRepo"})
        else:
            self.send_file(files[rest.split("/", 3)[3]], _commit(files))

    do_HEAD = do_GET

    def send_file(self, data, commit):
        hub, headers, status = self.server.hub, {"ETag": f'"{_digest(data)}"', "X-Repo-Commit": commit}, 200
        if hub.storage:
            return self.answer(302, headers | {"Location": hub.storage.address + self.path, "X-Linked-Size": len(data)})
        if hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
            headers["Content-Range"], status, data = f"bytes {first}-{last}/{len(data)}", 206, data[first : last + 1]
        if self.command == "HEAD":
            return self.answer(status, headers, b"", len(data))
        body = data[: len(data) // 2] if hub.cuts else data
        hub.cuts, hub.sent = max(hub.cuts - 1, 0), hub.sent + len(body)
        self.answer(status, headers, body, len(data))

    def answer(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        for header in {**dict(headers), "Content-Length": len(body) if length is None else length}.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = Hub(cache)
        server.hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.hub
        finally:
            server.hub.closing.set()
            server.shutdown()

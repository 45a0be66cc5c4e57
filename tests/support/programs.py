"""Drives llama.cpp's server and its perplexity tool."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from layoutc.runtime.bridge.launch import bridged_environment
from tests.support import llama
from tests.support.bridge import mock, run, said

TEXT = llama.SOURCE / "docs/build.md"  # any long English text that does not change
ONE_THREAD = ("-t", "1")
KL_MARGIN = 1.25  # ours may be this many times the divergence between llama.cpp's own two paths


class Divergence:
    """Mean KL divergence from the plain model, not repacked, in the same build."""

    def __init__(self, folder, build, plain, chunks, *options, context=128):
        program = llama.program("llama-perplexity", build)
        self.base = folder / f"{build}.logits"
        self.command = (program, "-c", context, "-b", context, *ONE_THREAD, "--kl-divergence-base", self.base)
        run(*self.command, "-m", plain, "-f", TEXT, "--chunks", chunks, "--no-repack", *options, bridged=False)

    def __call__(self, model, *options, bridged=True, **env):
        result = run(*self.command, "-m", model, "--kl-divergence", *options, env=mock("DRAIN_LOG", bridged) | env)
        assert bool(said(result)) == bridged
        mean = re.search(r"Mean +KLD: +(\S+).*", result.stdout + result.stderr)
        print(self.base.stem, model.name, *options, mean[0])
        return float(mean[1])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def listening(command, env, folder, port, health):
    """Starts a server, waits until that path answers, and gives a function that posts to it."""

    def request(path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
        try:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())
        finally:
            connection.close()

    log, environment = folder / "server.log", {name: str(value) for name, value in env.items()}
    with log.open("w") as out:
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=out, stderr=out, process_group=0)
    try:
        for _ in range(6000):
            assert process.poll() is None, log.read_text(errors="replace")
            with suppress(ConnectionError):
                if "error" not in request(health):
                    break
            time.sleep(0.1)
        yield request
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a router has children
        process.wait()


def server(folder, build, *options, prefix=(), env=None):
    port = free_port()
    command = [llama.program("llama-server", build), "--host", "127.0.0.1", "--port", port, "--no-webui"]
    command = [*prefix, *command, "--offline", "-c", "1024", *ONE_THREAD, *options]
    return listening(command, bridged_environment() | (env or {}), folder, port, "/health")

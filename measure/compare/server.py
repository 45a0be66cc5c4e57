"""An encoder in llama-server, which answers on a socket in a folder of its own, and so to nobody else."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from numpy.typing import NDArray

from layoutc.errors import LayoutcError
from layoutc.measure.bench_llama import LABELS, Contender

Outputs = NDArray[np.float64]  # an embedding for each text, or one score
_POLLING = 0.02  # seconds


@dataclass(frozen=True)
class Server:
    client: httpx2.Client
    log: Path
    ranks: bool

    def outputs(self, texts: Sequence[str]) -> tuple[Outputs, int]:
        """With the count of their tokens. A reranker scores them against the start of the first."""
        if self.ranks:
            reply = self._post("/rerank", {"query": texts[0][: len(texts[0]) // 4], "documents": texts})
            rows = [[each["relevance_score"]] for each in sorted(reply["results"], key=lambda each: each["index"])]
        else:
            reply = self._post("/v1/embeddings", {"input": texts})
            rows = [each["embedding"] for each in reply["data"]]
        return np.array(rows, np.float64), reply["usage"]["prompt_tokens"]

    @property
    def said(self) -> str:
        return self.log.read_text(errors="replace")

    def _post(self, path: str, body: object) -> Any:
        reply = self.client.post(path, json=body)
        if reply.is_error:
            raise LayoutcError(f"llama-server did not take the texts: {reply.text[:300]}")
        return reply.json()


@contextmanager
def serving(program: Path, contender: Contender, ranks: bool) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="layoutc-") as folder:
        socket, log = Path(folder, "s.sock"), Path(folder, "log")
        options = "--reranking" if ranks else "--embeddings", "--host", str(socket), *contender.server_options
        with log.open("wb") as out:
            command, environment = contender.command(program, "serve", *options), contender.whole_environment
            process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=out, stderr=out)
        transport = httpx2.HTTPTransport(uds=str(socket))
        try:
            with httpx2.Client(transport=transport, base_url="http://server", timeout=None, trust_env=False) as client:
                while process.poll() is None and not _is_ready(client):
                    time.sleep(_POLLING)
                yield Server(client, log, ranks)
        except httpx2.TransportError:
            last = "\n".join(log.read_text(errors="replace").strip().splitlines()[-5:])
            raise LayoutcError(f"{program} failed on {contender.model} ({LABELS[contender.case]}):\n{last}") from None
        finally:
            process.terminate()
            process.wait()


def _is_ready(client: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return client.get("/health").is_success
    return False

"""Reads parts of a file on the hub, so that a header costs megabytes and not the whole download."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from httpx2 import TransportError

from layoutc.errors import LayoutcError
from layoutc.rewriter.files import FileState, Input
from layoutc.rewriter.hub.failures import explained
from layoutc.rewriter.hub.library import constants, utils
from layoutc.rewriter.limits import MIB

_MOST_AHEAD = 4 * MIB
_RETRIES = 2


@dataclass
class _Piece:
    start: int = 0
    data: bytearray = field(default_factory=bytearray)

    @property
    def end(self) -> int:
        return self.start + len(self.data)


@dataclass(frozen=True)
class RemoteInput(Input):
    url: str
    headers: Mapping[str, str]
    _piece: _Piece = field(default_factory=_Piece)

    @classmethod
    def at(cls, url: str, headers: Mapping[str, str], name: Path, size: int) -> "RemoteInput":
        return cls(name, -1, FileState(0, 0, size, 0, 0, 0), url, headers)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        piece, end = self._piece, offset + len(buffer)
        piece.data = piece.data if piece.start <= offset <= piece.end else bytearray()
        del piece.data[: offset - piece.start]
        piece.start = offset
        if piece.end < end:  # the longer a header has proved to be, the more of it is likely to follow
            self._extend(min(end + min(offset // 2, _MOST_AHEAD), self.state.size))
        buffer[:] = piece.data[: len(buffer)]

    def _extend(self, end: int) -> None:
        with explained(str(self.path)):
            for _ in range(_RETRIES):
                with suppress(TransportError):
                    return self._request(end)
            self._request(end)

    def _request(self, end: int) -> None:
        piece = self._piece
        headers = {**self.headers, "Range": f"bytes={piece.end}-{end - 1}", "Accept-Encoding": "identity"}
        limit = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with utils.get_session().stream("GET", self.url, headers=headers, timeout=limit) as reply:
            if not reply.is_success:
                reply.read()
                utils.hf_raise_for_status(reply)
            if not reply.headers.get("Content-Range", "bytes 0-").startswith(f"bytes {piece.end}-"):
                raise LayoutcError(f"{self.path}: this server does not send parts of a file. Download it whole.")
            for chunk in reply.iter_bytes():
                piece.data += chunk[: end - piece.end]
                if piece.end == end and reply.status_code != 206:  # else read on, which keeps the connection
                    break
        if piece.end < end:
            raise TransportError("its answer ended early")

"""Reads the small text files that users supply: layouts, devices and perf's output."""

import json
from pathlib import Path

from layoutc.errors import LayoutcError


def read_text(path: Path, most_bytes: int, *, lenient: bool = False) -> str:
    """UTF-8, -16 or -32. An error gives only the cause: the caller adds the file's name and the way out.

    `lenient` suits a file whose meaning is all in ASCII, where a legacy code page does no harm.
    """
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)  # not all of a model that was named by mistake
    except OSError as error:
        raise LayoutcError(error.strerror) from None
    too_large = len(data) > most_bytes
    try:
        text = data.decode(json.detect_encoding(data), "replace" if lenient or too_large else "strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise LayoutcError(f"line {line} is not valid {error.encoding.upper()}; save the file as UTF-8") from None
    if "\0" in text:
        raise LayoutcError("is not text")
    if too_large:
        raise LayoutcError(f"is longer than {most_bytes:,} bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")

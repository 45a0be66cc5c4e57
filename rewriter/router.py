"""Whether an output has displaced a plain file in the eyes of `llama-server --models-dir`."""

import os
from collections.abc import Iterable
from pathlib import Path

from layoutc.rewriter.destinations import open_existing
from layoutc.rewriter.operations import Rewritten

_DRAFT_PREFIXES = ("mtp-", "dspark-", "dflash-")


def router_warning(result: Rewritten) -> str | None:
    """Only a server knows which folders it serves, so this asks what it would make of the output's."""
    folder = result.paths[0].parent
    if not result.written or result.paths[0] == result.plan.model.path or _is_no_subfolder(folder):
        return None
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in entries if entry.name.endswith(".gguf") and os.path.isfile(entry)]
    except OSError:
        return None
    outputs = {path.name for path in result.paths}
    before = [open_existing(folder / name) for name in _taken(name for name in names if name not in outputs)]
    loaded_before = before and all(shard and shard.is_plain for shard in before)
    intruder = next((path for path in result.written if path.name in _taken(names)), None)
    if not (intruder and loaded_before):
        return None
    return (
        f"if {os.path.abspath(folder)} is a subfolder of llama-server's --models-dir, the server now takes "
        f"{intruder.name} from it, which stock llama.cpp cannot load. Move the output to a folder of its own."
    )


def _taken(names: Iterable[str]) -> list[str]:
    """The model, projector and draft that the server takes from a subfolder that lists these names, unsorted."""
    found: dict[str, str] = {}
    for name in names:
        if "mmproj" in name:
            found["projector"] = name
        elif name.startswith(_DRAFT_PREFIXES):
            found.setdefault("draft", name)
        else:
            found["set" if "-00001-of-" in name else "single"] = name
    model = found.get("set") or found.get("single")
    return list(filter(None, (model, found.get("projector"), found.get("draft")))) if model else []


def _is_no_subfolder(folder: Path) -> bool:
    """In --models-dir itself, each file is a model of its own."""
    known = (os.sep, os.path.expanduser("~"), os.environ.get("LLAMA_ARG_MODELS_DIR"))
    return os.path.realpath(folder) in (os.path.realpath(each) for each in known if each)

"""Why a command would fail on a rewritten model, or gain nothing from one. Asked before any waiting."""

import sys

from layoutc.auto import command as options
from layoutc.auto.command import Command
from layoutc.bridge.diagnosis import Installation, examine_program
from layoutc.errors import LayoutcError

_NEED_THE_ORIGINAL = ("export-lora", "finetune", "quantize", "gguf-split", "download", "tokenize")
_OUT_OF_REACH = {
    options.MODEL_URL: "it does not fetch from an address (-mu). Download the model, and give it with -m",
    options.DOCKER: "it does not fetch from Docker Hub (-dr). Download the model, and give it with -m",
    options.MORE_SHARDS: "it does not follow --shard. Put the shards in one folder",
    options.RPC: "an RPC server cannot run a rewritten model",
}


def check(command: Command) -> Installation | None:
    """Raises the first obstacle. A program that cannot be examined, such as a script, is trusted."""
    if command.tool in _NEED_THE_ORIGINAL:
        raise LayoutcError(f"{command.program} has no use for a rewritten model.")
    for option, cause in _OUT_OF_REACH.items():
        if command.value(option):
            raise LayoutcError(f"{cause}.")
    if command.switch(options.CHECK_TENSORS):
        raise LayoutcError("--check-tensors would take interleaved weights for damage.")
    if any(not rule.endswith("=CPU") for rule in command.every_value(options.PLACEMENT)):
        raise LayoutcError("--override-tensor moves weights out of plain CPU memory.")
    found = examine_program(command.program) if command.tool else None
    device = command.value(options.DEVICE)
    if device != "none" and (device not in (None, "auto") or sys.platform == "darwin" or (found and found.gpus)):
        raise LayoutcError(
            "this llama.cpp can use a GPU, and layoutc is for the CPU alone. To use it, add `-dev none`."
        )
    return found

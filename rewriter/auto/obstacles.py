"""Why a command would fail on a rewritten model, or gain nothing from one. Asked before any waiting."""

import re
import subprocess
import sys
from pathlib import Path

from layoutc.errors import LayoutcError
from layoutc.rewriter.auto import command as options
from layoutc.rewriter.auto.command import Command
from layoutc.runtime.bridge.diagnosis import Installation, examine_program

_NEED_THE_ORIGINAL = ("export-lora", "finetune", "quantize", "gguf-split", "download", "tokenize")
_FRESH_STARTS = ("sudo", "doas", "su", "ssh", "docker", "podman", "systemd-run")  # they drop the environment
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
    launcher, *its_options = [Path(word).name for word in command.launcher] or [""]
    if launcher in _FRESH_STARTS or (launcher == "env" and {"-", "-i", "--ignore-environment"} & set(its_options[:1])):
        raise LayoutcError(f"{launcher} would start llama.cpp without layoutc. Put `layoutc run` after it.")
    if command.tool not in (None, "bench") and command.value(options.MODEL) and command.value(options.REPOSITORY):
        raise LayoutcError("releases of llama.cpp differ on what -m means beside -hf. Give only one of them.")
    if command.switch(options.CHECK_TENSORS):
        raise LayoutcError("--check-tensors would take interleaved weights for damage.")
    if any(not rule.endswith("=CPU") for rule in command.every_value(options.PLACEMENT)):
        raise LayoutcError("--override-tensor moves weights out of plain CPU memory.")
    found = examine_program(command.program) if command.tool else None
    if found and found.gpus and not _sees_a_gpu(command):
        found = found._replace(gpus=())
    device = command.value(options.DEVICE)
    if device != "none" and (device not in (None, "auto") or sys.platform == "darwin" or (found and found.gpus)):
        raise LayoutcError(
            "this llama.cpp can use a GPU, and layoutc is for the CPU alone. To use it, add `-dev none`."
        )
    return found


def _sees_a_gpu(command: Command) -> bool:
    """Distributions build in GPU backends for everyone. If the program does not say, it may."""
    try:
        asking = [*command.invocation, "--list-devices"]
        done = subprocess.run(asking, capture_output=True, text=True, errors="replace", timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return True
    _, listed, devices = done.stdout.partition("Available devices:")
    return not listed or any(name != "BLAS" for name in re.findall(r"^ +(\S+):", devices, re.MULTILINE))

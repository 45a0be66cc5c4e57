"""`layoutc doctor`: what is installed, what is missing, and what that costs."""

import os
import sys
from collections.abc import Iterator

import click

from layoutc import __version__
from layoutc.errors import LayoutcError, printable

_Line = tuple[bool, str, str]  # fine or not, topic, text
_ATTENTION_MODES = {
    "auto": ", for every model that layoutc runs.",
    "always": ", for every model, as LAYOUTC_ATTENTION is always.",
    "off": " are not used, as LAYOUTC_ATTENTION is off.",
}


@click.command("doctor", short_help="Say what is missing, and whether a program will gain.")
@click.argument("program", required=False)
def command(program: str | None) -> None:
    """Say what is installed and what is missing, and whether a program will gain.

    PROGRAM is a program or library that uses ggml; by default, the llama.cpp on the PATH. The exit status is 1 only if
    a PROGRAM is named and cannot be used.

    \b
    Examples:
      layoutc doctor
      layoutc doctor ~/llama.cpp/build/bin/llama-server
      layoutc doctor ollama
    """
    from layoutc.runtime.bridge.diagnosis import diagnose

    click.echo(f"layoutc {__version__}, Python {sys.version.split()[0]}")
    for section in (_machine, _compilers, _model_tools):
        for line in section():
            _show(line)
    findings = diagnose(program)
    for finding in findings:
        _show((finding.ok, "llama.cpp", finding.text))
    if program is not None and not any(finding.ok for finding in findings):
        sys.exit(1)


def _show(line: _Line) -> None:
    fine, topic, text = line
    verdict = click.style("ok", fg="green") if fine else click.style("no", fg="yellow")
    click.echo(f"{verdict}  {topic:14}  " + f"\n{'':20}".join(map(printable, text.split("\n"))))


def _machine() -> Iterator[_Line]:
    from layoutc.runtime.hardware import cpu

    features = " ".join(sorted(cpu.host_features())) or "no vector features that layoutc uses"
    yield True, "CPU", f"{cpu.host_name()} ({cpu.host_architecture()}: {features})"
    try:
        cpu.require_64_bits()
    except LayoutcError as error:
        yield False, "system", str(error)
    best, *others = cpu.runnable_targets()
    yield True, "targets", best + (f" (the default), {', '.join(others)}" if others else "")
    yield _attention()
    yield _cache()


def _cache() -> _Line:
    from layoutc.runtime.cache import cache_folders, preferred_cache_dir
    from layoutc.runtime.cache_folders import is_noexec, why_unfit
    from layoutc.runtime.private_files import is_pinned

    try:
        folders, preferred = cache_folders(), preferred_cache_dir()
    except LayoutcError as error:
        return False, "cache", str(error)
    code, home = folders.code.resolve(), folders.homes[-1].resolve()
    if is_noexec(code):
        return False, "cache", f"{code} is mounted noexec, so no kernel can be loaded. Set LAYOUTC_CACHE to move it."
    if is_pinned(folders.code):
        loss = "a program that outlives its `layoutc run` loses the bridge"
        return False, "cache", f"{why_unfit(preferred)}, so {loss}. Set XDG_RUNTIME_DIR to a folder of your own."
    if not home.is_relative_to(os.path.realpath(preferred)):
        return False, "cache", f"{why_unfit(preferred)}, so {code} stands in. Set LAYOUTC_CACHE to move it."
    if code != home:
        return True, "cache", f"{home}; {why_unfit(preferred)}, so code runs from {code}"
    return True, "cache", str(home) + ("" if preferred.samefile(home) else f", as {why_unfit(preferred)}")


def _attention() -> _Line:
    from layoutc.runtime.hardware.cpu import float_target

    mode = os.environ.get("LAYOUTC_ATTENTION") or "auto"
    if mode not in _ATTENTION_MODES:
        return False, "attention", f"LAYOUTC_ATTENTION is {mode!r}; set it to auto, always or off."
    try:
        target = float_target(os.environ.get("LAYOUTC_TARGET"))
    except LayoutcError as error:
        return False, "attention", f"LAYOUTC_TARGET: {error}"
    return mode != "off", "attention", f"{target} kernels{_ATTENTION_MODES[mode]}"


def _compilers() -> Iterator[_Line]:
    from layoutc.runtime.hardware.cpu import host_architecture
    from layoutc.runtime.toolchain import ARCHITECTURES, find_compiler

    needs = [
        (
            None,
            "C compiler",
            "rewrite and restore work without one, more slowly; run gains nothing, and bench and tune fail.",
        )
    ]
    crosses = [
        (architecture, f"for {architecture}", f"Only needed to build for an {architecture} device on this machine.")
        for architecture in ARCHITECTURES
        if architecture != host_architecture()
    ]
    for architecture, topic, consequence in (*needs, *crosses):
        try:
            compiler = find_compiler(architecture)
            yield True, topic, f"{compiler} ({compiler.version})"
        except LayoutcError as error:
            yield False, topic, f"{error}\n{consequence}"


def _model_tools() -> Iterator[_Line]:
    from layoutc.runtime.toolchain import find_tool

    for name, package in (("qemu-aarch64", "qemu-user"), ("llvm-mca", "LLVM 19 or later")):
        path = find_tool(name)
        yield (
            bool(path),
            name,
            path or f"not found. Only needed to check or model Arm code on other CPUs: install {package}.",
        )

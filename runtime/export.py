"""What `layoutc compile` does: generates a layout's C for some targets, checks it, and writes it into a folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from layoutc.compiler.model import Layout
from layoutc.compiler.targets import target_named
from layoutc.errors import LayoutcError
from layoutc.runtime import emulated
from layoutc.runtime.building import KernelText, kernel_text
from layoutc.runtime.check import check_kernels
from layoutc.runtime.hardware.cpu import why_not_runnable
from layoutc.runtime.kernels import build
from layoutc.runtime.threads import in_parallel
from layoutc.runtime.toolchain import CompileError, NoCompilerError


@dataclass(frozen=True)
class Outcome:
    name: str
    target: str
    text: KernelText
    unchecked: str | None  # why it was not run; None if it ran and gave the reference's answers
    emulated: bool = False

    @property
    def header_path(self) -> Path:
        return Path(f"{self.name}.h")

    @property
    def source_path(self) -> Path:
        return Path(self.target, f"{self.name}.c")


def compile_layout(layout: Layout, targets: Sequence[str], check: bool = True, fast: bool = False) -> list[Outcome]:
    def outcome(target: str) -> Outcome:
        text = kernel_text(layout, target, fast=fast)
        unchecked = _check(layout, target, fast) if check else "--no-check was given"
        return Outcome(layout.name, target, text, unchecked, emulated=bool(why_not_runnable(target)))

    return list(in_parallel(outcome, targets))


def require_folder(folder: Path) -> None:
    """Refuses before the work is done, and creates nothing."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise LayoutcError(f"{existing}: is not a folder. Choose another output with -o.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise LayoutcError(f"{existing}: may not be written. Choose another output with -o.")


def write_files(folder: Path, outcomes: Sequence[Outcome]) -> None:
    """No file gets its name until all are written."""
    texts = {folder / each.header_path: each.text.header for each in outcomes}
    texts |= {folder / each.source_path: each.text.source for each in outcomes}
    drafts: dict[Path, Path] = {}
    try:
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = path.with_name(f".{path.name}.{os.getpid()}")
            drafts[path].write_text(text)
        for path, draft in drafts.items():
            draft.replace(path)
    except OSError as error:
        raise LayoutcError(f"{path}: cannot be written ({error.strerror}). Choose another output with -o.") from error
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _check(layout: Layout, target: str, fast: bool) -> str | None:
    emulator = None
    if reason := why_not_runnable(target):
        if target_named(target).architecture != emulated.ARCHITECTURE:
            return reason
        if not (emulator := emulated.find_emulator()):
            return f"{reason}; install qemu-user to check it"
    try:
        check_kernels(
            emulated.EmulatedKernels(layout, target, emulator, fast) if emulator else build(layout, target, fast=fast)
        )
    except NoCompilerError as error:
        return str(error).partition("\n")[0]
    except CompileError as error:
        raise LayoutcError(
            f"{layout.name} on {target}: {error} --no-check writes the C without building it."
        ) from error
    return None

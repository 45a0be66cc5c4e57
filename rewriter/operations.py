"""`rewrite` and `restore`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from layoutc.errors import LayoutcError, printable
from layoutc.rewriter import limits
from layoutc.rewriter.cautions import nothing_to_interleave, plan_warnings, why_host_cannot_run
from layoutc.rewriter.conversion import to_interleaved, to_standard
from layoutc.rewriter.foreign import describe_foreign
from layoutc.rewriter.given import read_given_layouts
from layoutc.rewriter.jobs import Progress
from layoutc.rewriter.model import Model, PathLike, Paths, open_model, open_shards
from layoutc.rewriter.names import output_paths, restored_stem, rewritten_stem
from layoutc.rewriter.plan import Options, Plan, plan_model
from layoutc.rewriter.stamp import BLANK_CHECKSUM, Fingerprints
from layoutc.rewriter.stores import store_at
from layoutc.rewriter.writing import Writer


@dataclass(frozen=True)
class Rewritten:
    plan: Plan
    paths: tuple[Path, ...]  # of the whole rewritten set; give llama.cpp the first
    written: tuple[Path, ...]  # by this call
    unchanged: bool  # the input already has these layouts; unless an output was named, `paths` are its own
    warnings: tuple[str, ...]
    would_write: tuple[Path, ...] | None = None  # after a dry run, unless the real one would be refused


@dataclass(frozen=True)
class Restored:
    paths: tuple[Path, ...]
    written: tuple[Path, ...]
    rescued: bool  # another program interleaved it, so there were no checksums to hold it to
    warnings: tuple[str, ...] = ()


def rewrite(
    model: Paths | Model,
    output: PathLike | None = None,
    *,
    target: str | None = None,
    layouts: Sequence[PathLike] = (),
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    for_ik_llama: bool = False,
    dry_run: bool = False,
    force: bool = False,
    replace: bool = False,
    jobs: int = 1,
    shard: int | None = None,
    progress: Progress | None = None,
) -> Rewritten:
    """Interleaves a model, as `layoutc rewrite` does. `target` defaults to this host's; `shard` counts from 1.

    An `output` that is named is written even if the input already has its layouts.
    """
    if for_ik_llama and layouts:
        raise LayoutcError("ik_llama.cpp runs only its own layouts: leave out either --layout or --for ik_llama.")
    source = open_model(model)
    _refuse_foreign(source)
    given = read_given_layouts(layouts)
    plan = plan_model(source, Options(resolve_target(target), given, tuple(include), tuple(exclude), for_ik_llama))
    limits.LAYOUTS.check(source.path, len(plan.layouts))
    if not (plan.layouts or dry_run):
        raise LayoutcError(nothing_to_interleave(plan) + " --dry-run gives every reason.")
    choices = iter(plan.choices)
    conversions = [
        to_interleaved(each, list(islice(choices, len(each.tensors))), for_ik_llama, fingerprints)
        for each, fingerprints in zip(source.shards, _fingerprints(source, dry_run), strict=True)
    ]
    stem = rewritten_stem(source.path, "ik_llama" if for_ik_llama else plan.target)
    paths = _destinations(source, output, replace, stem)
    writer = Writer(source, conversions, paths, _selection(source, shard), force, replace, jobs)
    unchanged = all(conversion.changes_nothing for conversion in conversions)
    if not plan.layouts:  # only a dry run gets here
        return Rewritten(plan, paths, (), unchanged, (nothing_to_interleave(plan),))
    unusable = why_host_cannot_run() if target is None and not for_ik_llama else None
    warnings: tuple[str, ...] = (unusable,) if unusable else ()
    if unchanged and not replace and output is None:
        return Rewritten(plan, tuple(s.path for s in source.shards), (), unchanged, warnings, () if dry_run else None)
    warnings += tuple(plan_warnings(plan)) + _moved_out_of_store(source, output, paths)
    try:
        if unusable and replace:
            raise LayoutcError(
                f"{source.path}: --replace refuses it: {unusable} For another machine, give --device or --target."
            )
        outcome = writer.rehearse() if dry_run else writer.write(progress)
    except LayoutcError as refusal:
        if not dry_run:
            raise
        # The plan is still wanted, for a model that this disk cannot hold twice too.
        return Rewritten(plan, paths, (), unchanged, (*warnings, f"without --dry-run this would fail: {refusal}"))
    written, would_write = ((), outcome.written) if dry_run else (outcome.written, None)
    return Rewritten(plan, paths, written, unchanged, warnings + outcome.warnings, would_write)


def restore(
    model: Paths,
    output: PathLike | None = None,
    *,
    force: bool = False,
    replace: bool = False,
    jobs: int = 1,
    shard: int | None = None,
    progress: Progress | None = None,
) -> Restored:
    """Gives back the original of a rewritten model, or standard types for one that another program interleaved."""
    # After --replace, these shards are the only copy: a stranger among them must not lock the rest away.
    source = open_model(model) if shard is None else open_shards(model)
    mixture = None if shard is None else source.describe_mixture()
    conversions = [to_standard(each) for each in source.shards]
    if not replace and all(conversion.changes_nothing for conversion in conversions):
        raise LayoutcError(f"{source.path}: this is a plain model, not a rewritten one: there is nothing to restore.")
    paths = _destinations(source, output, replace, restored_stem(source.path))
    rescued = any(not (each.stamp or each.is_plain) for each in source.shards)
    writer = Writer(source, conversions, paths, _selection(source, shard), force, replace, jobs, undoing=not rescued)
    outcome = writer.write(progress)
    warnings = ((mixture,) if mixture else ()) + _moved_out_of_store(source, output, paths) + outcome.warnings
    return Restored(paths, outcome.written, rescued, warnings)


def resolve_target(target: str | None) -> str:
    from layoutc.compiler.targets import target_named
    from layoutc.runtime.hardware.cpu import host_target

    return host_target() if target is None else target_named(target).name


def _destinations(model: Model, output: PathLike | None, replace: bool, stem: str) -> tuple[Path, ...]:
    if output is not None and os.fspath(output).endswith(os.sep) and not os.path.isdir(output):
        raise LayoutcError(f"{output}: the folder does not exist. Create it first.")
    if not replace:
        return output_paths(model.path, len(model.shards), None if output is None else Path(output), stem)
    if output is not None:
        raise LayoutcError(f"{model.path}: --replace keeps the model's own name, so leave out -o.")
    return tuple(shard.path for shard in model.shards)


def _moved_out_of_store(model: Model, output: PathLike | None, paths: tuple[Path, ...]) -> tuple[str, ...]:
    store = output is None and paths[0].parent != model.path.parent and store_at(model.path.parent)
    return (
        (f"the input is in {store}, which layoutc leaves alone, so the output is {paths[0].absolute()}.",)
        if store
        else ()
    )


def _fingerprints(model: Model, dry_run: bool) -> Sequence[Fingerprints | None]:
    if len(model.shards) == 1:
        return [None]
    return [Fingerprints(BLANK_CHECKSUM, BLANK_CHECKSUM)] * len(model.shards) if dry_run else model.fingerprints


def _selection(model: Model, shard: int | None) -> slice:
    if shard is None:
        return slice(None)
    if not 1 <= shard <= len(model.shards):
        raise LayoutcError(f"{model.path}: there is no shard {shard}. Give a number from 1 to {len(model.shards)}.")
    return slice(shard - 1, shard)


def _refuse_foreign(model: Model) -> None:
    for shard in model.shards:
        for record, tensor in zip(shard.header.records, shard.tensors, strict=True):
            if tensor.layout and not shard.stamp:
                raise LayoutcError(
                    f"{shard.path}: tensor {printable(tensor.name)} has {describe_foreign(record.type_id)}. "
                    "Run `layoutc restore` on the model first, which gives it standard types."
                )

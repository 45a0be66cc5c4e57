"""`rewrite` and `restore`."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from layoutc.errors import LayoutcError, printable
from layoutc.rewriter import limits
from layoutc.rewriter.conversion import to_interleaved, to_standard
from layoutc.rewriter.foreign import describe_foreign
from layoutc.rewriter.given import read_given_layouts
from layoutc.rewriter.jobs import Progress
from layoutc.rewriter.model import Model, PathLike, Paths, open_model
from layoutc.rewriter.names import is_ollama_blob, output_paths, restored_stem, rewritten_stem
from layoutc.rewriter.plan import Options, Plan, plan_model
from layoutc.rewriter.roles import Role, role_of
from layoutc.rewriter.writing import Writer
from layoutc.words import plural


@dataclass(frozen=True)
class Rewritten:
    plan: Plan
    paths: tuple[Path, ...]  # of the whole rewritten set; give llama.cpp the first
    written: tuple[Path, ...]  # by this call
    unchanged: bool  # the input already has these layouts; unless an output was named, `paths` are its own
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Restored:
    paths: tuple[Path, ...]
    written: tuple[Path, ...]
    rescued: bool  # another program interleaved it, so there were no checksums to hold it to


def rewrite(
    model: Paths,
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

    An `output` that is named is always written, even if it is no more than a copy.
    """
    if for_ik_llama and layouts:
        raise LayoutcError("ik_llama.cpp runs only its own layouts: leave out either --layout or --for ik_llama.")
    source = open_model(model)
    _refuse_foreign(source)
    given = read_given_layouts(layouts)
    plan = plan_model(source, Options(resolve_target(target), given, tuple(include), tuple(exclude), for_ik_llama))
    limits.LAYOUTS.check(source.path, len(plan.layouts))
    if not (plan.layouts or dry_run) and output is None:
        raise LayoutcError(_nothing_to_interleave(plan) + " --dry-run gives every reason, and -o writes a copy anyway.")
    choices = iter(plan.choices)
    conversions = [to_interleaved(s, list(islice(choices, len(s.tensors))), for_ik_llama) for s in source.shards]
    stem = rewritten_stem(source.path, "ik_llama" if for_ik_llama else plan.target)
    paths = _destinations(source, output, replace, stem)
    part = _part(source, shard)
    unchanged = all(conversion.changes_nothing for conversion in conversions)
    if unchanged and not replace and output is None:
        return Rewritten(plan, tuple(s.path for s in source.shards), (), unchanged, ())
    written = () if dry_run else Writer(force, replace, jobs, progress).write(source, conversions[part], paths[part])
    return Rewritten(plan, paths, written, unchanged, _warnings(plan))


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
    source = open_model(model)
    conversions = [to_standard(each) for each in source.shards]
    if not replace and all(conversion.changes_nothing for conversion in conversions):
        raise LayoutcError(f"{source.path}: this is a plain model, not a rewritten one: there is nothing to restore.")
    paths = _destinations(source, output, replace, restored_stem(source.path))
    part = _part(source, shard)
    written = Writer(force, replace, jobs, progress).write(source, conversions[part], paths[part])
    return Restored(paths, written, any(not (each.stamp or each.is_plain) for each in source.shards))


def resolve_target(target: str | None) -> str:
    from layoutc.compiler.targets import target_named
    from layoutc.hardware.cpu import host_target

    return host_target() if target is None else target_named(target).name


def _destinations(model: Model, output: PathLike | None, replace: bool, stem: str) -> tuple[Path, ...]:
    if output is not None and os.fspath(output).endswith(os.sep) and not os.path.isdir(output):
        raise LayoutcError(f"{output}: the folder does not exist. Create it first.")
    if not replace:
        return output_paths(model.path, len(model.shards), None if output is None else Path(output), stem)
    if output is not None:
        raise LayoutcError(f"{model.path}: --replace keeps the model's own name, so leave out -o.")
    return tuple(shard.path for shard in model.shards)


def _part(model: Model, shard: int | None) -> slice:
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


def _nothing_to_interleave(plan: Plan) -> str:
    sizes: Counter[str | None] = Counter()
    for choice in plan.choices:
        sizes[choice.reason] += choice.tensor.size
    cause = f"the main reason: {sizes.most_common(1)[0][0]}" if sizes else "it holds no tensors"
    floats = sizes and not any(choice.tensor.type.is_quantized for choice in plan.choices)
    way_out = "Quantise it first, with llama-quantize" if floats else "Run it as it is"
    return f"{plan.model.path}: nothing to interleave ({cause}). {way_out}."


def _warnings(plan: Plan) -> tuple[str, ...]:
    warnings = [] if plan.layouts else [_nothing_to_interleave(plan)]
    if is_ollama_blob(plan.model.path):
        warnings.append("Ollama cannot load a rewritten file. Run it with llama.cpp; Ollama's own copy is untouched.")
    if unused := [layout.name for layout in plan.options.layouts if layout not in plan.layouts]:
        warnings.append(f"no tensor takes the layout {', '.join(unused)}.")
    forced = [c.tensor.name for c in plan.choices if c.layout and role_of(c.tensor.name) is Role.UNKNOWN]
    if forced:
        warnings.append(
            f"--include took in {plural(len(forced), 'tensor')} not known to be matmul weights, such as "
            f"{printable(forced[0])}. If llama.cpp uses one in another way, it will refuse to run the model."
        )
    return tuple(warnings)

"""`verify` and `inspect`, which write nothing."""

from dataclasses import dataclass
from pathlib import Path

from layoutc.errors import LayoutcError, printable
from layoutc.rewriter.conversion import to_original
from layoutc.rewriter.jobs import Jobs, Progress
from layoutc.rewriter.model import Model, Paths, open_model
from layoutc.rewriter.operations import resolve_target
from layoutc.rewriter.plan import Choice, Options, plan_model
from layoutc.rewriter.shard import Shard
from layoutc.rewriter.stamp import Checksums
from layoutc.rewriter.transfer import Advance, damage_error, discard, find_damage, listed, transfer


@dataclass(frozen=True)
class Verified:
    path: Path
    tensors: int  # that were checked
    unchecked: tuple[Path, ...]  # the plain shards of a half-finished set, which hold no checksums


def verify(model: Paths, against: Paths | None = None, *, jobs: int = 1, progress: Progress | None = None) -> Verified:
    """Unpacks every tensor and holds it to its stored checksum, and to the original if there is one. Raises if not."""
    subject = open_model(model)
    original = None if against is None else open_model(against)
    shards = [shard for shard in subject.shards if shard.stamp or original]
    if not shards:
        raise LayoutcError(
            f"{subject.path}: layoutc did not rewrite this model, so it holds no checksums. "
            "Compare it with another using --against."
        )
    both = shards + list(original.shards if original else ())
    found = Jobs(jobs, sum(shard.size for shard in both), progress).map(_checksums, both)
    pairs = zip(both, found, strict=True)
    if errors := [damage_error(shard, parts) for shard, sums in pairs if (parts := find_damage(shard, sums))]:
        raise LayoutcError("\n".join(map(str, errors)))
    if original:
        _compare(subject, found[: len(shards)], original, found[len(shards) :])
    unchecked = tuple(shard.path for shard in subject.shards if not (shard.stamp or original))
    return Verified(subject.path, sum(len(shard.tensors) for shard in shards), unchecked)


def _checksums(shard: Shard, advance: Advance) -> Checksums:
    return transfer(to_original(shard), discard, advance)


def _compare(subject: Model, ours: list[Checksums], original: Model, theirs: list[Checksums]) -> None:
    """By name, so that an original that is split in another way will do."""

    def contents(model: Model, found: list[Checksums]) -> dict[str, object]:
        sums = [checksum for shard in found for checksum in shard.tensors]
        return {t.name: (t.type, t.shape, checksum) for t, checksum in zip(model.tensors, sums, strict=True)}

    left, right = contents(subject, ours), contents(original, theirs)
    parts = [f"tensor {printable(name)}" for name in left | right if left.get(name) != right.get(name)]
    # Only layoutc promises to keep the metadata, and only a like split has the same headers.
    if not parts and len(ours) == len(theirs):
        pairs = zip(subject.shards, ours, theirs, strict=True)
        if any(shard.stamp and a.rest != b.rest for shard, a, b in pairs):
            parts.append("the header or padding")
    if parts:
        raise LayoutcError(
            f"{subject.path}: it differs from {original.path} in {listed(parts)}. "
            "Check that this is the file that it was made from."
        )


def inspect(model: Paths | Model) -> tuple[Choice, ...]:
    """Each tensor, with the layout that it has now or the reason why it is plain."""
    subject = open_model(model)
    reasons: dict[str, str | None] = {}
    if not all(shard.stamp for shard in subject.shards):
        plan = plan_model(subject, Options(resolve_target(None)))
        reasons = {choice.tensor.name: choice.reason or "not rewritten yet" for choice in plan.choices}
    for shard in subject.shards:
        if shard.stamp:
            reasons |= zip((tensor.name for tensor in shard.tensors), shard.stamp.reasons, strict=True)
    return tuple(Choice(t, t.layout, None if t.layout else reasons[t.name]) for t in subject.tensors)

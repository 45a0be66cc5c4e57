"""A model both plain and rewritten, whichever it was given as."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from layoutc.errors import LayoutcError
from layoutc.rewriter import restore, rewrite
from layoutc.rewriter.cautions import nothing_to_interleave
from layoutc.rewriter.model import Model
from layoutc.rewriter.plan import Options, Plan, plan_model
from layoutc.rewriter.stores import scratch_folder
from layoutc.runtime.hardware.cpu import host_target
from layoutc.runtime.hardware.defaults import multiplies_floats


class Forms(NamedTuple):
    plain: Path
    rewritten: Path  # or the plain one, if all that is ours of it is floats that stay where they lie
    scratch: Path  # the folder that holds the copy, and goes with it

    @property
    def differ(self) -> bool:
        return self.plain != self.rewritten


def require_both_forms(model: Model) -> None:
    """Else there would be nothing to compare."""
    if any(layout.type_id is not None for layout in model.layouts):
        raise LayoutcError(f"{model.path}: it has another program's types. Compare what `layoutc restore` makes of it.")
    if not (model.layouts or (plan := _plan(model)).layouts or _has_our_floats(model)):
        raise LayoutcError(nothing_to_interleave(plan))


def _plan(model: Model) -> Plan:
    return plan_model(model, Options(host_target()))


def _has_our_floats(model: Model) -> bool:
    return any(multiplies_floats(host_target(), each.type.name, each.rows, each.k) for each in model.tensors)


@contextmanager
def both_forms(model: Model, progress: Callable[[int, int], None]) -> Iterator[Forms]:
    path = model.path.absolute()
    try:
        scratch = scratch_folder(path)
    except OSError as error:
        raise LayoutcError(
            f"{path}: there is no place beside it for a passing copy: {error.strerror}. "
            "Name the model through a link in a folder that can be written."
        ) from error
    with scratch as folder:
        if model.layouts:
            yield Forms(restore(path, folder, progress=progress).paths[0], path, Path(folder))
        elif _plan(model).layouts:
            yield Forms(path, rewrite(path, folder, progress=progress).paths[0], Path(folder))
        else:
            yield Forms(path, path, Path(folder))

"""What the user should know about a plan, though it can be carried out."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from layoutc.errors import LayoutcError, printable
from layoutc.rewriter.plan import UNLESS_INCLUDED, Plan
from layoutc.rewriter.roles import Role, role_of
from layoutc.rewriter.stores import is_ollama_blob
from layoutc.rewriter.transfer import listed
from layoutc.words import plural


def plan_warnings(plan: Plan) -> Iterator[str]:
    if is_ollama_blob(plan.model.path):
        yield "Ollama cannot load a rewritten file. Run it with llama.cpp; Ollama's own copy is untouched."
    if unused := [layout.name for layout in plan.options.layouts if layout not in plan.layouts]:
        yield f"no tensor takes the layout {', '.join(unused)}."
    if plan.options.for_ik_llama:
        yield (
            "ik_llama.cpp has no CUDA code for these R4 types, so it cannot multiply them on a GPU, even for a long "
            "prompt. With a GPU, use the plain model, or keep the GPU's tensors plain with --exclude."
        )
    for role in (Role.DOUBTFUL, Role.UNKNOWN):
        if names := [c.tensor.name for c in plan.choices if c.layout and role_of(c.tensor.name) is role]:
            yield (
                f"--include took in {_by_kind(names)}: {UNLESS_INCLUDED[role]}. A llama.cpp that does more than "
                "multiply by such a tensor cannot run the model; --exclude keeps it plain."
            )


def why_host_cannot_run() -> str | None:
    from layoutc.runtime.hardware.cpu import require_64_bits

    try:
        require_64_bits()
    except LayoutcError as error:
        return str(error)
    return None


def nothing_to_interleave(plan: Plan) -> str:
    asked_for = [choice for choice in plan.choices if plan.options.includes(choice.tensor.name)]
    sizes: Counter[str | None] = Counter()
    for choice in asked_for or plan.choices:
        sizes[choice.reason] += choice.tensor.size
    cause = f"the main reason: {sizes.most_common(1)[0][0]}" if sizes else "it holds no tensors"
    return f"{plan.model.path}: nothing to interleave ({cause}). {_way_out(plan)}."


def _way_out(plan: Plan) -> str:
    tensors = plan.model.tensors
    if tensors and not any(tensor.type.is_quantized for tensor in tensors):
        return "Run it as it is: `layoutc run` speeds most floats where they lie"
    if tensors and not any(plan.options.includes(tensor.name) for tensor in tensors):
        return "Check the pattern against the names that `layoutc inspect` lists"
    return "To make every tensor plain, use `layoutc restore`" if plan.model.layouts else "Run it as it is"


def _by_kind(names: list[str]) -> str:
    """Names a tensor once for all layers."""
    kinds: defaultdict[str, list[str]] = defaultdict(list)
    for name in names:
        kinds[re.sub(r"\.[0-9]+\.", ".", name)].append(printable(name))
    return listed(
        [f"{first} (and in {plural(len(rest), 'more layer')})" if rest else first for first, *rest in kinds.values()]
    )

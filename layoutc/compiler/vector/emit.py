"""Puts a plan's kernels, quantiser and loops together as C."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.resources import files

from layoutc.compiler.vector.activations import emit_quantize_block
from layoutc.compiler.vector.ir import TooLarge
from layoutc.compiler.vector.lower import Block, lower
from layoutc.compiler.vector.panel import Panel, split
from layoutc.compiler.vector.plan import Kernel, Plan
from layoutc.compiler.vector.render import Renderer

CACHE_LINE = 64
GEMV_TURN = 128  # weights of a row in one turn of the loop, below which its overhead shows
MOST_PANEL_BYTES = 96 * 1024  # it lies on the stack, of which a thread under musl has 128 KiB
SLAB_BYTES = 320 * 1024  # leaves room for weights and results in an L2 cache of 512 KiB


@dataclass(frozen=True)
class Lowered:
    plan: Plan
    streams: tuple[Block, ...]
    panel: Panel

    @property
    def panel_blocks(self) -> int:
        return max(min(self.plan.schedule.panel_bytes, MOST_PANEL_BYTES) // self.panel.block_bytes, 1)


def lower_plan(plan: Plan) -> Lowered:
    panel = split(lower(plan, plan.tile), plan.isa.vector_bytes)
    if panel.block_bytes > MOST_PANEL_BYTES:
        raise TooLarge("its unpacked blocks would not fit a thread's stack")
    return Lowered(plan, tuple(lower(plan, kernel) for kernel in plan.streams), panel)


def emit_vector(lowered: Lowered) -> str:
    """C that defines `act_size`, `quantize` and `matmul`."""
    plan = lowered.plan
    renderer = Renderer(plan.isa)
    kernels = [_stream(renderer, plan, *pair) for pair in zip(plan.streams, lowered.streams, strict=True)]
    kernels += [_stream_table(plan), _fill_panel(renderer, plan, lowered.panel), _sweep(renderer, plan, lowered.panel)]
    sizes = {
        "BLOCK_SIZE": plan.layout.format.block_size,
        "TILE_ROWS": plan.layout.rows,
        "TILE_BYTES": plan.layout.tile_bytes,
        "TOKEN_GROUP": plan.activations.group,
        "ACT_BLOCK_BYTES": plan.activations.block_bytes,
        "ACT_SCALE_OFFSET": plan.activations.offset(None),
        "STREAM_ROWS": _rows(plan, plan.streams[0]),
        "STREAM_TOKENS": plan.streams[-1].tokens,
        "PANEL_ROWS": _rows(plan, plan.tile),
        "PANEL_BLOCKS": lowered.panel_blocks,
        "PANEL_BLOCK_BYTES": lowered.panel.block_bytes,
        "SWEEP_TOKENS": plan.tile.tokens,
        "SLAB_BYTES": SLAB_BYTES,
        "PREFETCH": plan.schedule.prefetch,
    }
    parts = [
        "enum {\n" + "".join(f"    {name} = {size},\n" for name, size in sizes.items()) + "};\n",
        files(__package__).joinpath("memory.c").read_text(),
        "\n".join(renderer.definitions()) + "\n",
        emit_quantize_block(plan.activations),
        *kernels,
        files(__package__).joinpath("loops.c").read_text(),
    ]
    return "\n".join(parts)


def _function(comment: str, signature: str, before: list[str], body: list[str], after: Iterable[str] = ()) -> str:
    lines = [
        "align_frame();",
        *before,
        "for (int64_t left = blocks; left != 0; left--) {",
        *_indented(body),
        "}",
        *after,
    ]
    head = [f"/* {comment} */", f"__attribute__((noinline)) static void {signature} {{"]
    return "\n".join([*head, *_indented(lines), "}\n"])


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _rows(plan: Plan, kernel: Kernel) -> int:
    return kernel.vectors * plan.isa.lanes


def _tiles(plan: Plan, kernel: Kernel) -> range:
    return range(_rows(plan, kernel) // plan.layout.rows)


def _groups(plan: Plan, kernel: Kernel) -> range:
    return range(-(-kernel.tokens // plan.activations.group))


def _weight_pointers(tiles: range) -> list[str]:
    return [f"const uint8_t *w{tile} = w[{tile}];" for tile in tiles]


def _advance(pointer: str, numbers: range, size: str) -> str:
    return ", ".join(f"{pointer}{number} += {size}" for number in numbers) + ";"


def _variables(renderer: Renderer, block: Block) -> list[str]:
    return [f"floats {variable.name} = {renderer.call('zero_floats')};" for variable in block.updates]


def _body(renderer: Renderer, block: Block, rolled: bool = False) -> list[str]:
    lines = renderer.statements(block.values, rolled)
    return lines + [f"{variable.name} = {renderer.expression(value)};" for variable, value in block.updates.items()]


def _stores(renderer: Renderer, plan: Plan, block: Block, add: bool) -> Iterable[str]:
    for (token, vector), value in sorted(block.outputs.items(), key=lambda item: item[0]):
        address, rows = f"(uint8_t *)(y[{token}] + {vector * plan.isa.lanes})", renderer.expression(value)
        if add:
            addends = (renderer.call("as_floats", ints) for ints in (renderer.call("load", address), rows))
            rows = renderer.call("as_ints", renderer.call("float_add", *addends))
        yield renderer.call("store", address, rows) + ";"


def _with_prefetches(plan: Plan, tiles: range, body: list[str]) -> list[str]:
    """Spreads one prefetch for each cache line of the block evenly through it."""
    if not plan.schedule.prefetch:
        return body
    offsets = range(0, max(plan.layout.tile_bytes - CACHE_LINE // 4, 1), CACHE_LINE)
    prefetches = [f"prefetch_near(w{tile}, ahead + {offset});" for offset in offsets for tile in tiles]
    spread = list(body)
    for number, prefetch in reversed(list(enumerate(prefetches))):
        spread.insert(number * len(body) // len(prefetches), prefetch)
    # At the end of its rows, each pointer looks ahead to the rows that it will read in the next call.
    share = plan.schedule.prefetch // len(tiles)
    leap = f" + (left * TILE_BYTES > {share} ? 0 : {len(tiles) - 1} * blocks * TILE_BYTES)" if len(tiles) > 1 else ""
    return [f"const int64_t ahead = {share}{leap};", *spread]


def _stream(renderer: Renderer, plan: Plan, kernel: Kernel, block: Block) -> str:
    tiles, groups = _tiles(plan, kernel), _groups(plan, kernel)
    pointers = [f"const uint8_t *x{group} = x[{group * plan.activations.group}];" for group in groups]
    body = _with_prefetches(plan, tiles, _body(renderer, block))
    blocks_a_turn = GEMV_TURN // plan.layout.format.block_size if kernel.tokens == 1 else 1
    unroll = [f"#pragma GCC unroll {blocks_a_turn}"] if blocks_a_turn > 1 else []
    return _function(
        f"{_rows(plan, kernel)} rows x {kernel.tokens}, with {kernel.unit.instruction}, unpacked in registers.",
        f"stream{kernel.tokens}(float *const *y, const uint8_t *const *w, const uint8_t *const *x, int64_t blocks)",
        [*_weight_pointers(tiles), *pointers, *_variables(renderer, block), *unroll],
        [*body, _advance("w", tiles, "TILE_BYTES"), _advance("x", groups, "ACT_BLOCK_BYTES")],
        list(_stores(renderer, plan, block, add=False)),
    )


def _stream_table(plan: Plan) -> str:
    counts = range(1, plan.streams[-1].tokens + 1)
    chosen = (next(kernel for kernel in plan.streams if kernel.tokens >= count) for count in counts)
    entries = ", ".join(f"{{{_rows(plan, kernel)}, {kernel.tokens}, stream{kernel.tokens}}}" for kernel in chosen)
    return (
        "/* The smallest kernel for 1, 2, 3... tokens. */\n"
        "static const struct stream {\n    int rows, tokens;\n"
        "    void (*kernel)(float *const *, const uint8_t *const *, const uint8_t *const *, int64_t);\n"
        f"}} streams[] = {{{entries}}};\n"
    )


def _fill_panel(renderer: Renderer, plan: Plan, panel: Panel) -> str:
    tiles = _tiles(plan, plan.tile)
    return _function(
        "Unpacks PANEL_ROWS rows and their scales, in the order in which sweep_panel reads them.",
        "fill_panel(uint8_t *restrict panel, const uint8_t *const *w, int64_t blocks)",
        _weight_pointers(tiles),
        [*renderer.statements(panel.fill), _advance("w", tiles, "TILE_BYTES"), "panel += PANEL_BLOCK_BYTES;"],
    )


def _sweep(renderer: Renderer, plan: Plan, panel: Panel) -> str:
    groups, block = _groups(plan, plan.tile), panel.sweep
    pointers = [f"const uint8_t *x{group} = x + {group} * x_stride;" for group in groups]
    advance = [_advance("x", groups, "ACT_BLOCK_BYTES"), "panel += PANEL_BLOCK_BYTES;"]
    body = [*_body(renderer, block, plan.isa.slow_decoder), *advance]
    added, stored = (_indented(_stores(renderer, plan, block, add)) for add in (True, False))
    return _function(
        f"The panel times SWEEP_TOKENS tokens, with {plan.tile.unit.instruction}.",
        "sweep_panel(float *const *y, const uint8_t *panel, const uint8_t *x, int64_t x_stride,\n"
        "    int64_t blocks, int add)",
        [*pointers, *_variables(renderer, block)],
        body,
        ["if (add) {", *added, "} else {", *stored, "}"],
    )

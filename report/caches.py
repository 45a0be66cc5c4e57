"""What llama.cpp keeps of a conversation, from a model's metadata: caches that grow with it, and states that do not."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from layoutc.report.heads import guesses_windows, head_length, kv_heads, window_of
from layoutc.report.layers import Layer
from layoutc.report.settings import Settings
from layoutc.report.states import Rule, is_recurrent, rule_of, state_of

MICRO_BATCH = 512  # llama.cpp's default
_CELL_STEP = 256
_OVERLAPPING = 4  # at this ratio a compressor looks at two runs of positions, and has an indexer
_THINNED_FROM = 1 << 20  # tokens of training context


@dataclass(frozen=True)
class Cache:
    """One of a layer's caches. The counts are for one cell."""

    heads: int
    key: int  # elements of a head
    value: int  # 0 where the key serves as the value
    multiply_adds: int  # for one new token
    window: int | None = None
    ratio: int = 1  # positions to a cell
    shared: bool = False  # an earlier layer's
    whole: bool = False  # its window saves no memory
    index: bool = False  # an indexer scores it, by a plain matmul
    idle: bool = False  # allocated, and not read

    def cells(self, context: int) -> int:
        """As allocated: a window's cache also holds a micro-batch."""
        if self.window and not self.whole:
            context = min(context, self.window + MICRO_BATCH)
        return 0 if self.shared else -(-context // (self.ratio * _CELL_STEP)) * _CELL_STEP


@dataclass(frozen=True)
class Memory:
    """Of one sequence."""

    caches: Counter[Cache] = field(default_factory=Counter)
    states: Counter[Rule] = field(default_factory=Counter)  # f32 values
    notes: tuple[str, ...] = ()

    @property
    def state(self) -> int:
        return self.states.total()


def memory_of(settings: Settings, layers: Sequence[Layer]) -> Memory:
    if settings.traits.one_job_a_layer:
        layers = [
            each
            for each in layers
            if not settings.count("feed_forward_length", each.place) or each.place >= settings.layers
        ]
    attending = [layer for layer in layers if not is_recurrent(settings, layer)]
    caches = [replace(cache, idle=layer.idle) for layer in attending for cache in _caches(settings, layer)]
    caches = [cache for cache in caches if cache.heads and cache.key]
    if not settings.has_memory:
        return Memory(Counter(replace(cache, heads=0, window=None) for cache in caches))
    if settings.traits.routing_cache:
        caches += [replace(cache, heads=1, multiply_adds=cache.key + cache.value) for cache in caches[:1]]
    states: Counter[Rule] = Counter()
    for layer in layers:
        states[rule_of(layer)] += state_of(settings, layer)
        states["other"] += _compressor_state(settings, layer)
    return Memory(Counter(caches), states, tuple(_notes(settings, attending, caches, states.total())))


def _notes(settings: Settings, attending: Sequence[Layer], caches: Sequence[Cache], state: int) -> Iterator[str]:
    if not (caches or state):
        yield "The file does not describe its attention heads, so no KV cache or attention is counted."
    if settings.count("attention.kv_lora_rank") and not all(_is_latent(settings, layer) for layer in attending):
        yield "It has no attn_k_b, so llama.cpp caches whole keys and values; a newer conversion may cache less."
    if guesses_windows(settings):
        window = settings.count("attention.sliding_window")
        yield f"The file does not say which layers use its {window}-token window, so all are taken to."
    if any(cache.index for cache in caches):
        yield "Its sparse attention is counted as if it read the whole cache, so long contexts may be faster."


def _caches(settings: Settings, layer: Layer) -> Iterator[Cache]:
    traits, place = settings.traits, layer.place
    queries, window = settings.count("attention.head_count", place), window_of(settings, place)
    key, value = (head_length(settings, of, bool(window)) for of in ("key", "value"))
    own = Cache(kv_heads(settings, place), key, value, queries * (key + value), window)
    own = replace(own, shared=traits.borrows_caches or _shares(settings, place), whole=traits.keeps_every_cell)
    if traits.compressed:
        yield replace(own, value=0)
        yield from _compressed(settings, place, replace(own, value=0, window=None))
        return
    if _is_latent(settings, layer):  # all heads share one vector, which is both key and value
        rank = settings.count("attention.kv_lora_rank")
        key = key if settings.count("attention.key_length_mla") else rank + settings.count("rope.dimension_count")
        own = replace(own, heads=1, key=key, value=0, multiply_adds=queries * (key + rank))
    yield own
    if not window and _has_indexer(settings, place):
        index = _index(settings)
        pooled = settings.count("attention.indexer.kpool") or settings.count("attention.compress_ratios", place)
        rows = traits.pooled_index_rows if pooled else 1
        # One cache has room for values that nothing reads.
        yield replace(index, key=index.key * rows, value=own.value if traits.indexers == "after_dense" else 0)


def _is_latent(settings: Settings, layer: Layer) -> bool:
    expanded = "attn_kv_b.weight" in layer.suffixes and "attn_k_b.weight" not in layer.suffixes
    return bool(
        settings.count("attention.kv_lora_rank") and (settings.count("attention.key_length_mla") or not expanded)
    )


def _shares(settings: Settings, place: int) -> bool:
    owners = settings.traits.own_caches or settings.layers - settings.count("attention.shared_kv_layers")
    return owners <= place < settings.layers or settings.count("attention.kv_source_map", place, missing=place) != place


def _has_indexer(settings: Settings, place: int) -> bool:
    usual = {
        "thinned": settings.count("context_length") < _THINNED_FROM or place < 2 or place % 4 == 2,
        "after_dense": place >= settings.count("leading_dense_block_count"),
    }.get(settings.traits.indexers, True)
    listed = settings.traits.indexers == "everywhere" or settings.count("attention.indexer.types", place, usual)
    return bool(listed and settings.count("attention.indexer.top_k"))


def _index(settings: Settings) -> Cache:
    key = settings.count("attention.indexer.key_length")
    return Cache(1, key, 0, settings.count("attention.indexer.head_count") * key, index=True)


def _compressed(settings: Settings, place: int, keys: Cache) -> Iterator[Cache]:
    if ratio := settings.count("attention.compress_ratios", place):
        sources = settings.raw("attention.kv_source_layers") is not None
        shared = sources and not settings.lists("attention.kv_source_layers", place)
        caches = (keys, _index(settings)) if sources or ratio == _OVERLAPPING else (keys,)
        yield from (replace(cache, ratio=ratio, shared=shared) for cache in caches)


def _compressor_state(settings: Settings, layer: Layer) -> int:
    """The positions that wait to be merged, each as a vector and its weights."""
    ratio, key = settings.count("attention.compress_ratios", layer.place), head_length(settings, "key")
    if not settings.traits.compressed:
        return 0
    if settings.raw("attention.kv_source_layers") is not None:
        return 2 * ratio * key if settings.lists("attention.kv_source_layers", layer.place) else 0
    return 8 * ratio * (key + _index(settings).key) if ratio == _OVERLAPPING else 2 * ratio * key

"""The state that a recurrent, linear-attention or convolution layer keeps for a sequence, in f32 values."""

from typing import Literal

from layoutc.report.heads import head_length, kv_heads
from layoutc.report.layers import Layer
from layoutc.report.settings import Settings

Rule = Literal["delta net", "scan", "scan by row", "other"]
_RECURRENT_TENSORS = ("ssm_", "shortconv", "time_mix")


def is_recurrent(settings: Settings, layer: Layer) -> bool:
    """It keeps a state in place of keys and values."""
    traits = settings.traits
    if traits.state_only or traits.state_everywhere:
        return traits.state_only
    if traits.attention_period or not traits.known:
        if settings.raw("attention.recurrent_layers") is not None:
            return bool(settings.count("attention.recurrent_layers", layer.place))
        if period := settings.count("full_attention_interval", missing=traits.attention_period):
            return layer.place < settings.layers and (layer.place + 1) % period != 0
    if not traits.known and _has_recurrent_tensors(layer) and not layer.suffixes & {"attn_q.weight", "attn_k.weight"}:
        return True
    return not kv_heads(settings, layer.place)


def state_of(settings: Settings, layer: Layer) -> int:
    guessed = not settings.traits.known and _has_recurrent_tensors(layer)
    if not (guessed or settings.traits.state_everywhere or is_recurrent(settings, layer)):
        return 0
    history = _embedding_history(settings) if settings.lists("ple.layers", layer.place) else 0
    return _size(settings) + history


def rule_of(layer: Layer) -> Rule:
    """By which a token updates its state. layoutc has no operator for an "other", such as RWKV's."""
    names = {suffix.partition(".")[0] for suffix in layer.suffixes}
    if names & {"ssm_beta", "ssm_ba"}:
        return "delta net"
    if not {"ssm_a", "ssm_d"} <= names:
        return "other"
    # Mamba projects its own rates, as PLaMo 2 does, which has heads and no bias.
    return "scan by row" if {"ssm_x.weight", "ssm_conv1d.bias"} <= layer.suffixes else "scan"


def _has_recurrent_tensors(layer: Layer) -> bool:
    return any(suffix.startswith(_RECURRENT_TENSORS) for suffix in layer.suffixes)


def _size(settings: Settings) -> int:
    """The columns that a convolution remembers, and the matrix that a recurrence updates."""
    count, kind = settings.count, settings.traits.state
    width, heads = count("embedding_length"), count("attention.head_count")
    columns = max((count("shortconv.l_cache") or count("ssm.conv_kernel", missing=4)) - 1, 0)
    key = head_length(settings, "key")
    if kind == "channels":
        places = range(settings.layers)
        widths = (
            kv_heads(settings, place) * head_length(settings, "key", slides) for place in places for slides in (0, 1)
        )
        return columns * 2 * (max(widths, default=0) + width)
    if kind == "delayed":
        return columns * 2 * (heads + kv_heads(settings, 0)) * key + kv_heads(settings, 0) * key // 2
    if kind == "linear":
        return heads * key**2
    if head := count("wkv.head_size"):
        return width * (count("token_shift_count", missing=2) + head)
    if count("shortconv.l_cache"):
        return columns * width
    if head := count("kda.head_dim"):
        return heads * head * (3 * columns + head)
    inner, state = count("ssm.inner_size"), count("ssm.state_size")
    return columns * (inner + 2 * count("ssm.group_count") * state) + inner * state


def _embedding_history(settings: Settings) -> int:
    streams = settings.count("hyper_connection.count") * settings.count("embedding_length")
    return max(settings.count("ple.conv_kernel") - 1, 0) * settings.count("ple.ngram_size") * streams

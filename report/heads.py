"""A layer's attention heads: how many, how long, and how far back they look."""

from layoutc.report.settings import Settings

_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def kv_heads(settings: Settings, place: int) -> int:
    return settings.count("attention.head_count_kv", place, missing=settings.count("attention.head_count", place))


def head_length(settings: Settings, of: str, slides: int = False) -> int:
    """`of` is "key" or "value"."""
    counts = (settings.count("attention.head_count", place) for place in range(settings.blocks))
    usual = settings.count(f"attention.{of}_length") or settings.count("embedding_length") // next(
        filter(None, counts), 1
    )
    return (slides and settings.count(f"attention.{of}_length_swa")) or usual


def window_of(settings: Settings, place: int) -> int | None:
    traits = settings.traits
    window = settings.count(_WINDOW, missing=traits.default_window)
    if not window or traits.windowed_depth not in (0, settings.layers) or not _slides(settings, place):
        return None
    return traits.fixed_window or window


def guesses_windows(settings: Settings) -> bool:
    return bool(settings.count(_WINDOW)) and not settings.traits.known and settings.raw(_PATTERN) is None


def _slides(settings: Settings, place: int) -> bool:
    traits = settings.traits
    if isinstance(settings.raw(_PATTERN), tuple) and (
        traits.listed_windows or traits.window_period or not traits.known
    ):
        return bool(settings.count(_PATTERN, place))
    if traits.known and not traits.window_period:
        return traits.windows_everywhere
    period = settings.count(_PATTERN, missing=traits.window_period)
    return place < settings.layers and (not period or place % period != (0 if traits.first_is_full else period - 1))

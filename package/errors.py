"""The error that users are meant to see. Any other exception is a bug in layoutc."""

NO_THREAD = (
    "the system would not start another thread. Raise the limit on processes (ulimit -u, a container's pids limit) "
    "or on address space (ulimit -v), or use fewer threads."
)
NO_MEMORY = "out of memory. Close other programs, or raise the limit (ulimit -v, a container's memory limit)."


class LayoutcError(Exception):
    """Bad input or a missing tool. The message names the file, the cause and the way out."""


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

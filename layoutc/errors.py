"""The error that users are meant to see. Any other exception is a bug in layoutc."""


class LayoutcError(Exception):
    """Bad input or a missing tool. The message names the file, the cause and the way out."""


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)

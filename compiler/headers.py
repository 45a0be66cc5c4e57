"""The compiler's C headers as text, for files that must stand alone."""

import re
from importlib.resources import files


def header_text(*names: str) -> str:
    """Name each after those that it includes."""
    text = "\n".join(files(__package__).joinpath(name).read_text() for name in names)
    return re.sub(r'(?m)^#include ".*"\n', "", text)

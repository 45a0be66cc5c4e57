"""The compiler's C headers as text, for files that must stand alone."""

import re
from importlib.resources import files


def header_text(*names: str) -> str:
    """Name each after those that it includes."""
    text = "\n".join(files(__package__).joinpath(name).read_text() for name in names)
    return re.sub(r'(?m)^#include ".*"\n', "", text)


def declarations(*names: str) -> str:
    """Without the directives and inline functions, which cffi cannot read."""
    return re.sub(r"(?ms)^#.*?$|^[^\n]*static inline.*?^}", "", header_text(*names))

"""The C library in `c/` that lets an unmodified llama.cpp run rewritten files, and the ways to build and load it.

Importing this loads no numpy: `layoutc run` does so at every start.
"""

from layoutc.bridge.diagnosis import Finding, diagnose
from layoutc.bridge.launch import preload

__all__ = ["Finding", "diagnose", "preload"]

"""GGUF files: reading their headers, choosing layouts, and rewriting them safely."""

from layoutc.rewriter.checking import Verified, inspect, verify
from layoutc.rewriter.operations import Restored, Rewritten, restore, rewrite

__all__ = ["Restored", "Rewritten", "Verified", "inspect", "restore", "rewrite", "verify"]

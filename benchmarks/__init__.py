"""Measurements. `python -m benchmarks` runs them all, and each module runs alone; see docs/benchmarks.md."""

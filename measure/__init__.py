"""Timing, the Arm cycle model, a machine's peaks, tuning, and whole models in llama.cpp."""

"""The C library in `c/` that lets an unmodified llama.cpp run rewritten files, and the ways to build and load it."""

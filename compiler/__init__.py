"""Text to address table to plan to vector IR to C. Pure functions: no files, no processes, no GGUF."""

"""Flash attention for any pair of cache types. docs/architecture.md describes the whole."""

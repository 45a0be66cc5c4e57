"""Flash attention for any pair of cache types. docs/attention.md describes the whole."""

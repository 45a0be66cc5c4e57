"""Products on weights that are floats, in their source order. Activations stay f32, and so do sums."""

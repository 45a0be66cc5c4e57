"""Products on weights that are floats. Sums are f32, or exact integers where `--fast` rounds the weights."""

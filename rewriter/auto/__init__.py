"""`layoutc run --auto`: from the command that a user already types to the same one, on rewritten models."""

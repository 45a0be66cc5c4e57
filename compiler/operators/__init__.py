"""Operators on floats, generated from the IR: the recurrent blocks, and the small ones that lie between products."""

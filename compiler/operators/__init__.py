"""Small operators on floats, each one function in the IR."""

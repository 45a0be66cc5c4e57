"""Every limit of the language. Layout text may come from a stranger's model file, so these bound time and memory.

A released limit may grow but never shrink: files that were rewritten under it must still open.
"""

TEXT_LENGTH = 131072  # characters
WORD_LENGTH = 48  # characters of a name or a number
NESTING = 16  # braces and parentheses
DECLARATIONS = 128
ERRORS = 20  # after which checking stops

MIN_BLOCK_SIZE = 8
BLOCK_SIZE = 1024
ARRAYS = 16
INTEGER_BITS = 16
TABLES = 8
TABLE_BITS = 8
CODEBOOK_BITS = 12
CODEBOOK_WIDTH = 16
CODEBOOK_NUMBERS = 20480  # in all the codebooks of a format
CONSTANT = 32767  # magnitude of an offset or of a table's entry
TERMS = 16  # of a formula, or of any part of it, multiplied out
FACTORS = 8  # of a term
COEFFICIENT = 2**32  # and its reciprocal
INTEGER_PRODUCT = 2**31  # of a term's integer factors, so that a block's dot product fits 64 bits

ROWS = 32
TILE_WEIGHTS = 8192
TILE_BYTES = 16384
PIECES = 1024  # of a layout
LONG_FORM_LENGTH = 16384  # characters of a layout's body, so that its canonical text fits TEXT_LENGTH
ADDRESSES = 2**23  # entries in the address tables of all the layouts of a text
TYPE_ID = 65535  # greater ids belong to rewritten files

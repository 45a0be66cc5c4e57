"""Linear recurrences on a matrix of state: the gated delta net, and the scans of Mamba and Mamba-2."""

"""einsum of any number of operands, as a series of contractions."""

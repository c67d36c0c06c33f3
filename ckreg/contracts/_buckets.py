"""Rounds counts of rows, so that near problems share a tuning or a ranking."""

ROW_BITS = 3  # fixed NK is ranked by its rows rounded up to an eighth of their octave


def bucket(rows: int, bits: int = 0) -> int:
    """Up to one of 2**bits steps in each octave."""
    step = 1 << max((rows - 1).bit_length() - 1 - bits, 0)
    return -(-rows // step) * step

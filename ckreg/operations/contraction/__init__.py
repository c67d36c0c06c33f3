"""Batched tensor contraction."""

"""Chooses an instance, and remembers its launch."""

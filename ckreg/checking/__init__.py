"""Runs an instance between guard bands, and compares it with the reference."""

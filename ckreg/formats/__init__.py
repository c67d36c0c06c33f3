"""Quantized arrays: their formats, what they mean, and how they are made."""

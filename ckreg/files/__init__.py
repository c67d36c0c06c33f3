"""Reads descriptions and catalogs, and writes files whole."""

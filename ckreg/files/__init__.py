"""Reads descriptions, tables and catalogs, and writes files whole."""

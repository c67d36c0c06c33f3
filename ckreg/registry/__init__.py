"""Finds plugins, calls their hooks and reads their catalogs."""

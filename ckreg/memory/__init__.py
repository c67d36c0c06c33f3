"""Views of arrays, and their devices, memory and streams."""

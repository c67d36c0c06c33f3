"""Measures instances, and fits their cost models to the times. See docs/cost-models.md."""

"""Races instances, and stores the winners."""

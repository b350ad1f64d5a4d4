"""Whole jobs: the recipe schema, running, sweeps and searches, export and publishing."""

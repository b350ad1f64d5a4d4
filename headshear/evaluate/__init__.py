"""Measures a model and never modifies it."""

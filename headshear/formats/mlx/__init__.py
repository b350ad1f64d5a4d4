"""Quantised folders for mlx-lm."""

"""Checking a checkpoint folder and uploading it to a hub."""

"""Parsing and display only. Commands import the rest when they run, so that --help needs no torch."""

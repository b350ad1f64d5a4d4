"""In-context learning probes: sequences whose right answers are known."""

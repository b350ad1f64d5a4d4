"""Per-head diagnostics: slash patterns, ranks, RoPE frequencies, induction and the geometry of top-N sets."""

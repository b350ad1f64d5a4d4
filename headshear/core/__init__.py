"""The only code that knows transformers' internals, and the plumbing that every other part shares."""

"""Flags as values: documents, selectors, digests, override rules, evaluation. No I/O."""

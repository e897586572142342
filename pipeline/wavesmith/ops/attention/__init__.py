"""Attention over plain or paged keys. docs/attention.md describes it."""

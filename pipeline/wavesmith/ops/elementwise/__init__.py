"""Elementwise ops: one expression over arrays that broadcast against each other."""

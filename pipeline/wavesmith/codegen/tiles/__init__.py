"""The tile program: one workgroup's share of a matrix product, written from a schedule's numbers."""

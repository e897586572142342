"""Expressions with reductions over each row: norms, softmax and the like."""

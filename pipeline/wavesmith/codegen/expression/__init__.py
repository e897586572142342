"""The expression language: text, to a typed tree, to the scalar MLIR inside a linalg body."""

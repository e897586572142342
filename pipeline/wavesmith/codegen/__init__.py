"""Write MLIR values from Python: expressions, vectors, matrix instructions and the tile program."""

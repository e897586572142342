"""Matrix products: the linalg payload, and the tile program that a GPU's schedule puts in its place."""

"""Products in which each run of rows has a matrix of its own, and the whole gated layer of a mixture of experts."""

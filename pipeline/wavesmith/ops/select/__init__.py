"""The select family: select, partition, unique_consecutive, nonzero and cumsum, which are all one scan."""

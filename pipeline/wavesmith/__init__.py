"""A kernel compiler for AMD GPUs."""

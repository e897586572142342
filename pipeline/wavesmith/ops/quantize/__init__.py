"""Blockwise quantization: each block of values becomes small codes and one scale."""

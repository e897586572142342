"""Quantize and dequantize in the formats whose blocks follow the rows of a matrix."""

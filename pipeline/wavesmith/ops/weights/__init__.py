"""Quantized weight matrices as kernels see them. Linear layers, experts and dequantizing share this."""

"""Quantized tensors in safetensors files and model folders."""

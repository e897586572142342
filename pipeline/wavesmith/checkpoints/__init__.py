"""Quantized weights in safetensors files and model folders."""

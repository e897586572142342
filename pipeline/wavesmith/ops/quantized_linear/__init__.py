"""Linear layers whose 4-bit weights are decoded inside the product."""

"""The stored format: signatures, variants, launch plans, and the files that hold them."""

"""Recognise the dispatches that IREE cuts a user's program into, and write kernels for them."""

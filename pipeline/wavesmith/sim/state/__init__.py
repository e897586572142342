"""What a running kernel can change: registers and the three kinds of memory."""

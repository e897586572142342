"""Read machine code: its instructions, and what they show of a schedule."""

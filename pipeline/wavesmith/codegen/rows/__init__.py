"""The kernel of a dispatch that reduces rows: ours, and those of users' programs."""

"""Find the best numbers for a kernel on one chip. docs/tuning.md is the manual."""

"""Users' own MLIR programs. Each dispatch that we recognise takes one of our schedules."""

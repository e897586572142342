"""Spec and schedule to a checked bundle. The only part that needs the IREE compiler."""

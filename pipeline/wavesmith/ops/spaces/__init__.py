"""What the families' tuning spaces share: problems, models of a chip, and arrays on a device."""

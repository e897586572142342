"""One package for each op family, and the expression language that they share."""

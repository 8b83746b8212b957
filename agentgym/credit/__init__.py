"""Credit assignment: pure functions of trees, with no torch."""

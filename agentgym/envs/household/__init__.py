"""A household world in the style of ALFWorld, in pure Python."""

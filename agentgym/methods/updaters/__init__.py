"""Updaters, which change the weights with no gradient."""

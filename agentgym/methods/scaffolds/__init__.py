"""Scaffolds, which make an agent out of a model by deciding what it is asked."""

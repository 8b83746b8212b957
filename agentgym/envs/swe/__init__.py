"""Repair a repository so that hidden tests pass."""

"""Runs as a page to look at, and as chat data."""

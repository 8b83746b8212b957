"""Measuring agents, and checking what the machine can run."""

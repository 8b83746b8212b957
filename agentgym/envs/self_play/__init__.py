"""Environments in which models set each other tasks in Python."""

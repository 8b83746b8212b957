"""Environments that other libraries supply."""

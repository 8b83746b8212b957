"""Test reporting that runs inside a sandbox."""

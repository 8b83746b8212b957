"""The judge, which runs inside a sandbox."""

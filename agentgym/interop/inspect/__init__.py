"""Inspect AI's tasks as environments. Only `env.py` can be imported without the `inspect` extra."""

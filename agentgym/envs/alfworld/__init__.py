"""The real ALFWorld games, played through the `alfworld` package."""

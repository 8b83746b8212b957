"""Small games in text."""

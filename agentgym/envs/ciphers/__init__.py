"""Textbook cryptography puzzles, each of which hides a flag."""

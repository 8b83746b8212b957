"""Get things done in a shell."""

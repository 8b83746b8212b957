"""MiniWoB++ pages in a real Chromium."""

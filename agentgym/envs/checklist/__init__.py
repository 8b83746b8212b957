"""Dialogues with tools that are rewarded by checklists."""

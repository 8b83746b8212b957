"""Coding problems as games of tool calls: the input is hidden, and pieces of the solution are the tools."""

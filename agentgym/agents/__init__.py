"""Agents, the chat formats that they speak, and the policies that sample their tokens."""

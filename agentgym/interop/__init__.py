"""Other programs and protocols: OpenEnv, MCP, and agents that bring their own loop."""

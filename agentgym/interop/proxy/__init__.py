"""The user's own agent as an environment, behind a proxy that speaks OpenAI's and Anthropic's APIs."""

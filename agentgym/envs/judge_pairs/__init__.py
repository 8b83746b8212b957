"""`JudgePairs-v0`, in which the agent learns to judge."""

"""The `verifiers` library in both directions: `env` plays its environments here, and `taskset` offers it ours."""

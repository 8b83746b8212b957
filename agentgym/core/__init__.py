"""Messages, tasks, tools, the environment contract, the registry, the tree and run folders."""

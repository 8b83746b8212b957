"""What `agentgym init` writes. `templates/common` goes into every project, along with one other folder there."""

"""Our environments in the trainers of other libraries."""

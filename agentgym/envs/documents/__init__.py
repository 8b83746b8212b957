"""Any question with a context as a task on a computer: the context is in files, and so is the answer."""

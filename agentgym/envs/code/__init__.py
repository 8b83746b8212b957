"""Write a function or a program, graded by tests that its process never sees."""

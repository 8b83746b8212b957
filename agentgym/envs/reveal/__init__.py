"""Write a function, write tests for it, and improve it from their results."""

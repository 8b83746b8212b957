"""`Search-v0`: questions that are answered by searching a corpus."""

"""Pictures: what they are, how messages and contexts hold them, and how runs store them."""

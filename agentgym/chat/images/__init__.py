"""Pictures in a conversation: the tokens that stand for them, and the pixels that a model is given."""

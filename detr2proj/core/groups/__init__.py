"""Training-only query groups and their self-attention mask."""

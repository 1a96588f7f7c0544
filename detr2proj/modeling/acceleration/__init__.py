"""Compilation and activation checkpointing. Neither changes a state-dict key."""

"""Evaluators, and the report of an evaluation."""

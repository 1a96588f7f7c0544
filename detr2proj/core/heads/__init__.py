"""Prediction heads: `(layer, queries) -> (Predictions, Queries)`."""

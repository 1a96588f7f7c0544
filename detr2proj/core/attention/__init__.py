"""Attention modules. Each contains its projections and returns an update, which the layer adds and normalises."""

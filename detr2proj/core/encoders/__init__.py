"""Encoders: `(features) -> Features`."""

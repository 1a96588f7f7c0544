"""Necks: `(maps, batch) -> Features`."""

"""Query initialisation: `(features, count) -> (queries, proposals or None)`."""

"""Named comparisons of training runs over seeds. docs/experiments.md has the results."""

"""Error analysis of an evaluation, written as report.json and report.html."""

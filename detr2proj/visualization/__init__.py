"""Visualisations of detections, attention, queries and training runs."""

"""Running, exporting and measuring a trained model."""

"""The criterion, the matcher and the loss terms."""

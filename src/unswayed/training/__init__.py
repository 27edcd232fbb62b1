"""Training on one machine's data."""

"""Clean-ups that keep a model's results as they are."""

"""Checking a derived model against differences of its source. Nothing here shares derivative code with the engine."""

"""Bringing any model into the one form that the engine and the rules work on."""

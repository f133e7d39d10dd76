"""The language that rules, expansions and lowerings are written in."""

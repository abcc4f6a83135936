"""Traces an update to a flat graph, verifies it against eager execution, and compiles it."""

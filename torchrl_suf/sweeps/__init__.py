"""Expands a study file into jobs, and runs each in a subprocess."""

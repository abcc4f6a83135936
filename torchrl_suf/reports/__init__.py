"""Compares runs in tables, figures and an HTML page."""

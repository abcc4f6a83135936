"""Calls any supported type of frozen base policy through one interface."""

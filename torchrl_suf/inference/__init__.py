"""Loads the policy of a stored run, and its base."""

"""Policies that act in the environment's units, and the residual on a base policy."""

"""Writes a policy as standalone graphs, and its episodes as video."""

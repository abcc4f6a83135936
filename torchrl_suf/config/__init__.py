"""The settings of each command, and their validation."""

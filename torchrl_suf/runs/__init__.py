"""The run directory: its files, their migrations, its loggers and its fingerprints."""

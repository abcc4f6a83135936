"""Shared utilities: arrays, spaces, seeds, storage, signals and trusted code references."""

"""Collects transitions for training, from environments and from demonstrations."""

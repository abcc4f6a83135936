"""Actors and critics."""

from torchrl_suf.networks.builder import Networks

__all__ = ["Networks"]

"""The `torchrl-suf` command."""

from torchrl_suf.cli.main import main

__all__ = ["main"]

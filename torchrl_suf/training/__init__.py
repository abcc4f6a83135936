"""Runs phases on TorchRL's `Trainer`, with evaluation, policy selection and checkpoints."""

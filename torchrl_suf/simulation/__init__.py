"""Creates environments of every supported type, and steps them as one batch."""

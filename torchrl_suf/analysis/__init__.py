"""Statistics, diagnostics and plots of training results."""

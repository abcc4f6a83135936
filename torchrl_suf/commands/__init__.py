"""The library function behind each command."""

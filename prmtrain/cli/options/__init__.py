"""Flags that several commands share, and how their values become settings."""

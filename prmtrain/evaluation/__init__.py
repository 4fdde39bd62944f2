"""Metrics over scored traces, and their report. Nothing here needs a model."""

"""Metrics that need no framework."""

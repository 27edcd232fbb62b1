"""Measure how well a model holds."""

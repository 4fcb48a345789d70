"""Noise models and channels."""

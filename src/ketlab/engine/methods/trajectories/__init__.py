"""Sampled simulation of noisy and dynamic circuits."""

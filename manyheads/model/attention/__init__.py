"""Attention layers, and the backends that compute them over packed tokens."""

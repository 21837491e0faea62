"""The feed-forward sublayers."""

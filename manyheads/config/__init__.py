"""The typed config and its loading."""

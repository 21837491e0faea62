"""Estimates of memory and time for a layout, from the config alone."""

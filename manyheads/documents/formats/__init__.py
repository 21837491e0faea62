"""The file formats that come back with their text translated and all else as it was, one to a file.

Read `base.py` first, for the interface, and then a short one such as `json_strings.py`. `choice.py` has the table of
them, and says which one an input and an output call for.
"""

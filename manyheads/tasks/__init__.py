"""One file or folder for each task. Nothing outside it knows its name, but for the table in `config/seams.py`."""

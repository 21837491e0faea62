"""Align two files of words with eflomal, in both directions.

python eflomal_links.py SOURCES TARGETS FORWARD_LINKS REVERSE_LINKS
"""

import sys
from pathlib import Path

import eflomal

if __name__ == "__main__":
    sources, targets, forward, reverse = sys.argv[1:]
    with Path(sources).open() as one, Path(targets).open() as other:
        eflomal.Aligner().align(one, other, links_filename_fwd=forward, links_filename_rev=reverse)

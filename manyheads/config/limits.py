"""The most that a size may be: far beyond any real run, and short of what would hang or overflow before it failed.

docs/reference/limits.md lists them. This file imports nothing, so that the command line's options can use it.
"""

MOST_RANKS = 1 << 17
MOST_RANKS_A_NODE = 1024
MOST_LAYERS = 1024  # in a stack
MOST_EXPERTS = 1 << 16  # in a layer
MOST_WIDTH = 1 << 22  # features, and positions
MOST_PIECES = 1 << 24
MOST_MINUTES = 1_000_000
MOST_EPOCHS = 1_000_000
MOST_BEAM = 1024
MOST_SAMPLES = 4096  # of one sentence
MOST_TOKENS = 1 << 30  # in a batch; and sentences decoded at once
MOST_WEIGHT = 1e9
MOST_SECONDS = 1e9
MOST_COUNT = 10**15  # any other whole number but a seed

MOST_YAML_BYTES = 16 << 20
MOST_YAML_DEPTH = 32
MOST_ALIASED_CHARACTERS = 1_000_000
MOST_EXTENDED_FILES = 100

"""Limits the size of input files. Each limit is many times what a million GPUs need."""

MOST_ROWS = 3_000_000  # of a table, with its ranges expanded; a million GPUs are 382,000
MOST_IN_A_RANGE = 100_000
LARGEST_TABLE = 512 * 2**20
LARGEST_WORKBOOK = 2 * 2**30  # once unpacked
LARGEST_CAPTURE = 32 * 2**20  # of one device; the largest that we have is 0.3 MB
LARGEST_YAML = 32 * 2**20
# Aliases let a small file stand for a vast or endless one.
MOST_YAML_VALUES = 2_000_000
DEEPEST_YAML = 20

"""Limits the size of input files, so that reading one takes less than 1 GiB of memory."""

MOST_ROWS = 450_000  # of a table, with its ranges expanded; a million GPUs are 382,000
MOST_LINES = 2_000_000  # including blank lines, comments and devices that are skipped
LONGEST_ROW = 100_000  # characters
MOST_IN_A_RANGE = 100_000
LARGEST_TABLE = 128 * 2**20
LARGEST_WORKBOOK = 512 * 2**20  # once unpacked
LARGEST_WORKBOOK_PART = 16 * 2**20  # such as its styles, which are parsed whole
LARGEST_PAGE = 32 * 2**20  # from NetBox; a page of 1,000 devices is about 3 MB
LARGEST_CAPTURE = 16 * 2**20  # of one device; the largest that we have is 0.3 MB
LARGEST_REQUEST = 2**20  # of JSON, to the HTTP API; it can name 30,000 devices
LARGEST_UPLOAD = 8 * 2**30  # streamed to disk; a switch's operating system is about 2 GB
LARGEST_YAML = 8 * 2**20
# Aliases let a small file stand for a vast or endless one.
MOST_YAML_VALUES = 500_000
DEEPEST_YAML = 20
MOST_PROBLEMS = 1_000  # reported for one file

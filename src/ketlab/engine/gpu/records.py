"""The integer records that `encoding.py` writes and `kernels.py` reads."""

REGISTER_BITS = 4
REGISTER_COUNT = 1 << REGISTER_BITS  # amplitudes per thread
# A thread selects its entry of a table by this many parities of its first amplitude's index.
TABLE_RANK = 5
# The factor for register r is at position (r << TABLE_RANK) + entry of its table.
TABLE_SIZE = REGISTER_COUNT << TABLE_RANK

# Fields of a cursor.
SHARED_SHIFT = 48
INDEX_MASK = (1 << SHARED_SHIFT) - 1

# Columns of a row record. The first row of a pass has no steps: it loads and stores the tile.
FIRST_STEP = 0
END_STEP = 1
REGISTER_CURSORS = 2  # the XOR to a cursor for each bit of a register number
# A thread's first cursor is the XOR of two entries, for the low and high bits of its number.
LOW_THREAD_BITS = 5
HIGH_THREAD_BITS = 4
LOW_CURSORS = REGISTER_CURSORS + REGISTER_BITS
HIGH_CURSORS = LOW_CURSORS + (1 << LOW_THREAD_BITS)
ROW_SIZE = HIGH_CURSORS + (1 << HIGH_THREAD_BITS)

# Step kinds.
ROTATION = 0
OVERLAP = 1
TABLE = 2

# Columns of a step record.
KIND = 0
TARGET = 1  # the number of a table within its pass, or of an overlap within its program
REGISTER_X = 2  # the x mask on register numbers
REGISTER_SIGNS = 3  # bit r is the parity of the z mask on register r, relative to register 0
Z_MASK = 4
TABLE_MASKS = 2  # a TABLE step has parity masks in place of the three columns above
STEP_SIZE = TABLE_MASKS + TABLE_RANK

# Columns of a table record.
FIRST_DIAGONAL = 0
END_DIAGONAL = 1
ENTRY_COUNT = 2

"""The integer records that `encode.py` writes and `execute.py` reads: one per row, one per pass.

A row's phases are multiplied into a table of blocks. A block of the state selects its table entry
by up to MAX_TABLE_RANK parities of its block index. An item's code is its z mask with the block
bits replaced by a mask on the entry number.

A row iterates over a tile with a cursor: one integer that changes by XOR from step to step. It
packs the block's offset in the state, its table entry, and one sign bit for each rotation.
"""

# Row kinds.
ROTATION = 0  # multiply by a table of phases, then apply real rotations
OVERLAP = 1  # ⟨other|P|state⟩ for Paulis that share their x mask
APPLY = 2  # other += Σ weight · P · state, for Paulis that share their x mask

MAX_TILE_DIM = 14
MAX_TABLE_RANK = 8
MAX_ROTATIONS_PER_ROW = 15
MAX_IN_BLOCK_SLOTS = 4
MAX_SLOT_SIZE = 4  # rotations in one slot
MAX_SLOTS = 8

# Columns of a row record.
KIND = 0
# The row's items are FIRST_ITEM to END_ITEM - 1. The rotations are last, from FIRST_ROTATION.
FIRST_ITEM = 1
FIRST_ROTATION = 2
END_ITEM = 3
TABLE_RANK = 4  # the table has 2^TABLE_RANK entries
IN_BLOCK_SLOT_COUNT = 5
OUTER_COUNT = 6  # iterations of the outer loop
INNER_COUNT = 7  # iterations of the inner loop
# Offsets in the `tables` array. The table of an OVERLAP row is in the `sums` array instead.
TABLE_OFFSET = 8
COSINE_FLAG_OFFSET = 9  # the value there is non-zero if a slot's cosine is not in the table
SLOT_FACTORS_OFFSET = 10  # each slot's (cos, sin) blocks
IS_CHAINED = 11  # the blocks of one iteration differ in their sign bits
CROSSES_LANES = 12  # the x mask of a cross-block slot also has lane bits
# The remaining constants are the first columns of arrays. In an array indexed by slot, the first
# MAX_CROSS_BLOCK_SLOTS slots are cross-block, and IN_BLOCK_SLOT_COUNT in-block slots follow.
SLOT_SIZES = 13  # the number of rotations in each slot
COSINE_CODES = SLOT_SIZES + MAX_SLOTS  # the code that each slot's cosine depends on, or NO_CODE
TABLE_MASKS = COSINE_CODES + MAX_SLOTS  # parity masks on the block index, one per entry bit
SIGN_MASKS = TABLE_MASKS + MAX_TABLE_RANK  # parity masks on the block index, one per rotation
PARTNERS = SIGN_MASKS + MAX_ROTATIONS_PER_ROW  # the XOR from a cursor to its partner in each slot
LANE_MASKS = PARTNERS + MAX_SLOTS  # the lane bits of each slot's x mask
CURSOR_STEPS = LANE_MASKS + MAX_SLOTS  # the XOR of step k, indexed by the trailing zeros of k
ROW_SIZE = CURSOR_STEPS + MAX_TILE_DIM + 1
NO_CODE = -1

# Columns of a pass record.
BLOCK_BITS = 0  # the state has 2^BLOCK_BITS blocks after the pass
INITIAL_BLOCK_BITS = 1  # blocks from 2^INITIAL_BLOCK_BITS up are unwritten, and count as zero
TILE_DIM = 2  # a tile has 2^TILE_DIM blocks
FIRST_ROW = 3
END_ROW = 4
TILE_INDEX_MASK = 5  # the block bits that select a tile
TABLES_SIZE = 6  # the length of `tables` that the pass requires
SUMS_SIZE = 7  # the length of `sums` that the pass requires
OFFSET_STEPS = 8  # like CURSOR_STEPS, for the offsets of all the blocks of a tile
PASS_SIZE = OFFSET_STEPS + MAX_TILE_DIM + 1

# Fields of a cursor, from the lowest bits: offset, table entry, sign bits.
ENTRY_SHIFT = 40
SIGN_SHIFT = ENTRY_SHIFT + MAX_TABLE_RANK
OFFSET_MASK = (1 << ENTRY_SHIFT) - 1

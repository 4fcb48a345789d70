"""Encode scheduled passes as the records of `records.py`.

The scheduler runs twice. Its passes over the state become the GPU's passes, and its passes over
each of those, with tiles of REGISTER_COUNT amplitudes, become the rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ketlab.engine.dense.program import TileGeometry
from ketlab.engine.dense.scheduling import assign_passes
from ketlab.engine.gf2 import combine_columns
from ketlab.engine.gpu import records
from ketlab.engine.gpu.geometry import CONTIGUOUS_BLOCK_BITS, DeviceGeometry
from ketlab.engine.gpu.records import REGISTER_BITS, REGISTER_COUNT, TABLE_RANK
from ketlab.jit.decorators import BoolArray, IntArray
from ketlab.runtime.context import ExecutionContext

# The masks are shifted past the bits that every tile includes, which a row does not need.
_ROW_GEOMETRY = TileGeometry(np.float32, 0, REGISTER_BITS + CONTIGUOUS_BLOCK_BITS)
# These bound the time of encoding a row.
_MAX_DEFERRED_DIAGONALS = 128
_MAX_OPEN_TABLES = 8
_REGISTER_SIGNS = [
    sum(((register & z).bit_count() & 1) << register for register in range(REGISTER_COUNT))
    for z in range(REGISTER_COUNT)
]


class Item(NamedTuple):
    """A rotation, a diagonal (a phase or a scaling) or an overlap."""

    number: int  # its position in the program's values
    x: int
    z: int
    is_overlap: bool

    def is_anticommuting_with(self, other: "Item") -> bool:
        """Return True if the order of the two items matters."""
        return bool(((self.x & other.z) ^ (self.z & other.x)).bit_count() & 1)


class EncodedPass(NamedTuple):
    """One pass's ranges of records, and the size of the state that it leaves."""

    rows: range
    tables: range
    pivot_mask: int
    n_bits: int
    step_count: int


@dataclass
class _Table:
    """Diagonal items whose z masks, outside the registers, lie in the span of `masks`."""

    masks: list[int] = field(default_factory=list)
    diagonals: list[tuple[int, int]] = field(default_factory=list)  # (item number, code)

    def add_if_fits(self, number: int, register_z: int, thread_z: int) -> bool:
        """Add an item and return True, unless that would exceed TABLE_RANK."""
        code = register_z << TABLE_RANK
        for bit, mask in enumerate(self.masks):
            if thread_z ^ mask < thread_z:
                thread_z ^= mask
                code |= 1 << bit
        if thread_z:
            if len(self.masks) == TABLE_RANK:
                return False
            code |= 1 << len(self.masks)
            self.masks.append(thread_z)
        self.diagonals.append((number, code))
        return True


def _build_basis(masks: Iterable[int], padding: Iterable[int], rank: int) -> dict[int, int]:
    """Return a basis of `masks`, extended from `padding` to `rank` vectors, by ascending pivot.

    A vector's pivot is its top bit, which no other vector has.
    """
    basis: dict[int, int] = {}

    def add_mask(mask: int) -> None:
        for pivot, vector in basis.items():
            if mask & pivot:
                mask ^= vector
        if mask:
            new_pivot = 1 << (mask.bit_length() - 1)
            for pivot, vector in basis.items():
                if vector & new_pivot:
                    basis[pivot] = vector ^ mask
            basis[new_pivot] = mask

    for mask in set(masks):
        add_mask(mask)
    for mask in padding:
        if len(basis) >= rank:
            break
        add_mask(mask)
    assert len(basis) == rank
    return dict(sorted(basis.items()))


def _get_coordinates(mask: int, basis: dict[int, int]) -> int:
    """Return the selection of the vectors of `basis` whose sum is `mask`."""
    return sum(1 << bit for bit, pivot in enumerate(basis) if mask & pivot)


def _group_items(items: Sequence[Item], groups: IntArray) -> Iterator[list[Item]]:
    """Yield the items of each group, in ascending order of group and otherwise in order."""
    order = np.argsort(groups, kind="stable").tolist()
    for _, positions in groupby(order, groups.tolist().__getitem__):
        yield [items[position] for position in positions]


class _Layers:
    """A row's items as the fewest layers, each of diagonals followed by rotations and overlaps."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.paulis: list[tuple[Item, int]] = []  # each with its layer
        # The diagonals that a later item of the row depends on, and the others.
        self.required: list[tuple[Item, int]] = []
        self.optional: list[tuple[Item, int]] = []
        last_layers: dict[int, int] = {}  # by x mask
        blockers: list[tuple[Item, int]] = []  # the entries that can hold an item above layer 0
        for item in items:
            if not (item.x or item.is_overlap):
                flips = (k for x, k in last_layers.items() if (x & item.z).bit_count() & 1)
                self.optional.append((item, max(flips, default=-1) + 1))
                continue
            optional, self.optional = self.optional, []
            for entry in optional:
                is_flipped = (item.x & entry[0].z).bit_count() & 1
                (self.required if is_flipped else self.optional).append(entry)
                if is_flipped and entry[1]:
                    blockers.append(entry)
            layer = 0
            for other, other_layer in reversed(blockers):
                if other_layer > layer and item.is_anticommuting_with(other):
                    layer = other_layer
            if layer:
                blockers.append((item, layer))
            self.paulis.append((item, layer))
            last_layers[item.x] = max(last_layers.get(item.x, 0), layer)


class ProgramEncoder:
    """The records of the items that `items` selects, each in the pass at its position in `passes`.

    The state starts with `initial_bits` stored bits, and gains each bit that an item flips.
    """

    def __init__(
        self,
        geometry: DeviceGeometry,
        masks: tuple[IntArray, IntArray],
        is_overlap: BoolArray,
        items: IntArray,
        passes: IntArray,
        initial_bits: int,
        context: ExecutionContext,
    ) -> None:
        self._geometry = geometry
        self._context = context
        self.is_read_only = bool(len(items) and is_overlap.all())
        self.passes: list[EncodedPass] = []
        self.steps: list[list[int]] = []
        self.step_items: list[int] = []  # each step's item number; 0 for a table
        self.tables: list[tuple[int, int, int]] = []
        self.diagonals: list[tuple[int, int]] = []  # (item number, code)
        self.overlap_items: list[int] = []
        self._rows: list[list[int]] = []  # the step range, then register and thread cursors
        self._deferred: list[Item] = []  # diagonals that commute with everything encoded so far
        self._n_bits = geometry.pad_bits(initial_bits)

        columns = (items, masks[0][items], masks[1][items], is_overlap[items])
        all_items = list(map(Item, *(column.tolist() for column in columns)))
        groups = list(_group_items(all_items, passes)) or [[]]
        for pass_items in groups:
            self._encode_pass(pass_items, is_last=pass_items is groups[-1])

    def build_row_records(self) -> IntArray:
        """Return the row records, with each thread bit's cursor expanded into the two tables."""
        compact = np.array(self._rows, np.int64)
        rows = np.zeros((len(compact), records.ROW_SIZE), np.int64)
        rows[:, : records.LOW_CURSORS] = compact[:, : records.LOW_CURSORS]
        for thread_bit, cursors in enumerate(compact[:, records.LOW_CURSORS :].T):
            is_high, bit = divmod(thread_bit, records.LOW_THREAD_BITS)
            table = rows[:, records.HIGH_CURSORS if is_high else records.LOW_CURSORS :]
            table[:, 1 << bit : 2 << bit] = table[:, : 1 << bit] ^ cursors[:, None]
        return rows

    def _encode_pass(self, items: list[Item], *, is_last: bool) -> None:
        geometry = self._geometry
        x_masks = [item.x for item in items]
        self._n_bits = max(self._n_bits, max(x_masks, default=0).bit_length())
        unit_masks = [1 << bit for bit in range(self._n_bits)]
        tile_basis = _build_basis(
            x_masks + unit_masks[: geometry.line_bits], unit_masks, geometry.tile_bits
        )
        # Coordinate k of a tile also flips bank bit k mod line_bits, to spread rows over the banks.
        tile_cursors = [
            vector | ((1 << bit | 1 << bit % geometry.line_bits) << records.SHARED_SHIFT)
            for bit, vector in enumerate(tile_basis.values())
        ]
        first_row = len(self._rows)
        first_step = len(self.steps)
        first_table = len(self.tables)
        self._rows.append([0, 0, *tile_cursors[-REGISTER_BITS:], *tile_cursors[:-REGISTER_BITS]])

        z_masks = [0 if self.is_read_only else item.z for item in items]  # overlaps have no order
        shifted_masks = np.array((x_masks, z_masks), np.int64) << CONTIGUOUS_BLOCK_BITS
        row_numbers = assign_passes(
            _ROW_GEOMETRY, self._n_bits + CONTIGUOUS_BLOCK_BITS, *shifted_masks
        )
        groups = list(_group_items(items, row_numbers))
        for row_items in groups or [[]]:
            self._context.check_deadline()
            is_last_row = is_last and (not groups or row_items is groups[-1])
            self._encode_row(row_items, tile_basis, tile_cursors, first_table, is_last=is_last_row)
        self.passes.append(
            EncodedPass(
                rows=range(first_row, len(self._rows)),
                tables=range(first_table, len(self.tables)),
                pivot_mask=sum(tile_basis),
                n_bits=self._n_bits,
                step_count=len(self.steps) - first_step,
            )
        )

    def _encode_row(
        self,
        items: list[Item],
        tile_basis: dict[int, int],
        tile_cursors: list[int],
        first_table: int,
        *,
        is_last: bool,
    ) -> None:
        padding = reversed(tile_basis.values())
        basis = _build_basis((item.x for item in items), padding, REGISTER_BITS)
        first_step = len(self.steps)
        layers = _Layers(self._deferred + items)
        tables_by_layer = self._assign_tables(layers, basis, is_last=is_last)
        paulis_by_layer: dict[int, list[Item]] = {}
        for item, layer in layers.paulis:
            paulis_by_layer.setdefault(layer, []).append(item)
        for layer in sorted({*tables_by_layer, *paulis_by_layer}):
            for table in tables_by_layer.get(layer, ()):
                self._append_table_step(table, len(self.tables) - first_table)
            for item in paulis_by_layer.get(layer, ()):
                self._append_pauli_step(item, basis)
        if len(self.steps) == first_step:
            return

        register_cursors = [
            combine_columns(tile_cursors, _get_coordinates(vector, tile_basis))
            for vector in basis.values()
        ]
        # The lowest thread bits take distinct bank bits, so that a warp's accesses do not conflict.
        thread_bits = [bit for bit, pivot in enumerate(tile_basis) if pivot not in basis]
        bank_bits = {bit % self._geometry.line_bits: bit for bit in reversed(thread_bits)}.values()
        thread_bits.sort(key=lambda bit: bit not in bank_bits)
        thread_cursors = [tile_cursors[bit] for bit in thread_bits]
        self._rows.append([first_step, len(self.steps), *register_cursors, *thread_cursors])

    def _assign_tables(
        self, layers: _Layers, basis: dict[int, int], *, is_last: bool
    ) -> dict[int, list[_Table]]:
        """Return each layer's tables. Defer the optional diagonals that would add a table."""
        thread_mask = ((1 << self._n_bits) - 1) ^ sum(basis)
        tables_by_layer: dict[int, list[_Table]] = {}
        can_defer = not is_last and len(layers.optional) <= _MAX_DEFERRED_DIAGONALS
        self._deferred = []
        for position, (item, layer) in enumerate(layers.required + layers.optional):
            tables = tables_by_layer.setdefault(layer, [])
            entry = (item.number, _get_register_z(item, basis), item.z & thread_mask)
            if any(table.add_if_fits(*entry) for table in tables[-_MAX_OPEN_TABLES:]):
                continue
            if can_defer and position >= len(layers.required):
                self._deferred.append(item)
            else:
                tables.append(_Table())
                tables[-1].add_if_fits(*entry)
        return tables_by_layer

    def _append_table_step(self, table: _Table, number_in_pass: int) -> None:
        padding = [0] * (TABLE_RANK - len(table.masks))
        self.steps.append([records.TABLE, number_in_pass, *table.masks, *padding])
        self.step_items.append(0)
        first_diagonal = len(self.diagonals)
        self.diagonals += table.diagonals
        self.tables.append((first_diagonal, len(self.diagonals), 1 << len(table.masks)))

    def _append_pauli_step(self, item: Item, basis: dict[int, int]) -> None:
        step = [0] * records.STEP_SIZE
        step[records.REGISTER_X] = _get_coordinates(item.x, basis)
        step[records.REGISTER_SIGNS] = _REGISTER_SIGNS[_get_register_z(item, basis)]
        step[records.Z_MASK] = item.z
        if item.is_overlap:
            step[records.KIND] = records.OVERLAP
            step[records.TARGET] = len(self.overlap_items)
            self.overlap_items.append(item.number)
        self.steps.append(step)
        self.step_items.append(item.number)


def _get_register_z(item: Item, basis: dict[int, int]) -> int:
    """Return the z mask of `item` on register numbers."""
    register_z = 0
    for vector in reversed(basis.values()):
        register_z = register_z << 1 | (vector & item.z).bit_count() & 1
    return register_z

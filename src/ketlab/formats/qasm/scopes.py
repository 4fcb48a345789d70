"""Name resolution in a program, in a block, and in a gate's body."""

from collections.abc import Iterator
from itertools import chain

from ketlab.errors import InvalidInputError, format_value
from ketlab.formats.qasm.evaluate import CONSTANTS, QubitsValue, Scope, Value

_MAX_HARDWARE_QUBIT_NAME_CHARS = 12


class GlobalScope(dict[str, Value]):
    """The program's top-level names. A hardware qubit such as $3 needs no declaration."""

    def __init__(self) -> None:
        super().__init__(CONSTANTS)
        self.hardware_wire_count = 0
        # A label names one qubit or bit, such as q[1].
        self.wire_by_label: dict[str, int] = {}
        self.bit_by_label: dict[str, int] = {}

    def __missing__(self, name: str) -> Value:
        if not name.startswith("$") or len(name) > _MAX_HARDWARE_QUBIT_NAME_CHARS:
            raise KeyError(name)
        wire = self.wire_by_label[name] = int(name[1:])
        self.hardware_wire_count = max(self.hardware_wire_count, wire + 1)
        return QubitsValue((wire,), is_scalar=True)


class BlockScope(dict[str, Value]):
    """A block's names, which shadow those of the `outer` scope."""

    __slots__ = ("_outer",)

    def __init__(self, outer: Scope) -> None:
        self._outer = outer

    def __missing__(self, name: str) -> Value:
        value = self[name] = self._outer[name]  # cached, so that a deep block resolves it once
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(chain(self.keys(), self._outer)))


class GateScope(BlockScope):
    """A gate's arguments. Outer constants are visible, and outer qubits are not."""

    __slots__ = ()

    def __missing__(self, name: str) -> Value:
        value = self._outer[name]
        if isinstance(value, QubitsValue):
            raise InvalidInputError(
                f"A gate's body cannot use {format_value(name)}. Pass it as an argument."
            )
        return value

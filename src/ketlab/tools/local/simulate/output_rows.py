"""Convert the output values of a simulation to response rows."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

from ketlab.circuit.pauli import format_pauli, get_pauli_wires
from ketlab.engine.output_kinds import OutputRequest, ValueFormat
from ketlab.engine.results import Distribution, OutputValue, SampledEstimate, ShotSamples
from ketlab.runtime.context import ExecutionContext
from ketlab.tools.framework.response_limit import LazyValue, get_top_outcome_count, summarize_counts


class OutputRow(TypedDict):
    """One entry of the response's `outputs`: an output, or one term of an expectation."""

    kind: str
    wires: list[int] | list[int | None]
    shots: int | None
    value: Any
    name: NotRequired[str]
    bits: NotRequired[list[str]]
    bitstrings: NotRequired[list[str]]
    pauli: NotRequired[str]
    coefficient: NotRequired[float]
    standard_error: NotRequired[Any]


class ExpectationTotal(TypedDict):
    """The weighted sum of an expectation's terms."""

    name: str | None
    value: float
    standard_error: NotRequired[float]


_MIN_TERM_ROW_BYTES = 85  # as JSON
# Memory for each term and for each Pauli factor. Terms share their factor objects.
_BYTES_PER_TERM = 200
_BYTES_PER_FACTOR = 16


def _format_bitstrings(bit_rows: NDArray[np.uint8]) -> list[str]:
    lines = np.full((len(bit_rows), bit_rows.shape[1] + 1), ord("\n"), np.uint8)
    lines[:, :-1] = bit_rows + np.uint8(ord("0"))
    return lines.tobytes().decode().splitlines()


def _round_errors(standard_errors: Sequence[float]) -> list[float]:
    return [float(f"{error:.2g}") for error in standard_errors]


def _get_bit_columns(output: OutputRequest) -> list[int | None] | None:
    """Return each classical bit's sample column, with None for a bit that is never measured.

    Return None if the sample columns are already the bits.
    """
    if output.bits is None or len(output.bits) <= len(output.wires):
        return None
    column_indices = count()
    return [None if wire is None else next(column_indices) for _, wire in output.bits]


class OutputRowBuilder:
    """Builds response rows, rounding numbers to the digits that `precision` supports.

    `value_count` is the count of numbers in the rows built so far.
    """

    def __init__(self, precision: str, batch_size: int, context: ExecutionContext) -> None:
        self._context = context
        self._is_single_precision = precision == "complex64"
        self._batch_size = batch_size
        self.value_count = 0

    def _round_decimals(self, values: Any, max_magnitude: float = 1.0) -> Any:
        """Round values whose absolute error is proportional to `max_magnitude`."""
        leading_zeros = -int(np.log10(max(max_magnitude, 1e-7)))
        decimals = (8 if self._is_single_precision else 15) + leading_zeros
        return (np.round(values, decimals) + 0.0).tolist()  # adding 0.0 turns -0.0 into 0.0

    def _round_significant(self, values: Any) -> Any:
        """Round each value to 7 significant digits in single precision, or 15 in double."""
        values = np.asarray(values, np.float64)
        with np.errstate(divide="ignore"):
            exponents = np.floor(np.log10(np.abs(values)))
        mantissa_decimals = 6 if self._is_single_precision else 14
        max_decimals = 22 if self._is_single_precision else 300
        scale = 10.0 ** np.clip(mantissa_decimals - exponents, 0, max_decimals)
        return (np.round(values * scale) / scale + 0.0).tolist()

    def _repeat_for_batch(self, value: Any) -> Any:
        """Repeat `value` for each of the identical circuits in a batch of more than one."""
        return value if self._batch_size == 1 else [value] * self._batch_size

    def _defer_value(
        self,
        render: Callable[[], Any],
        summarize: Callable[[], Mapping[str, Any]] = dict,
        *,
        value_count: int,
        min_json_bytes: int,
        held_bytes: int,
    ) -> LazyValue:
        """Return a LazyValue. `value_count` and `min_json_bytes` are for one batch entry."""
        self.value_count += value_count * self._batch_size
        return LazyValue(min_json_bytes * self._batch_size, held_bytes, render, summarize)

    def _defer_probabilities(self, distribution: Distribution) -> LazyValue:
        def summarize_probabilities() -> dict[str, Any]:
            ranked = sorted(
                distribution.top_outcomes.items(), key=lambda entry: (-entry[1], entry[0])
            )
            top_outcomes = dict(ranked[: get_top_outcome_count(distribution.width)])
            probabilities = list(top_outcomes.values())
            return {
                "top": dict(zip(top_outcomes, self._round_significant(probabilities), strict=True)),
                "distinct": distribution.distinct_count,
                "top_probability": min(self._round_significant(sum(probabilities)), 1.0),
            }

        if distribution.weights is None:
            return LazyValue(
                min_json_bytes=0, held_bytes=0, render=None, summarize=summarize_probabilities
            )
        outcome_count = 1 << distribution.width
        return self._defer_value(
            lambda: self._repeat_for_batch(self._round_significant(distribution.to_dense())),
            summarize_probabilities,
            value_count=outcome_count,
            min_json_bytes=4 * outcome_count,
            held_bytes=distribution.weights.nbytes,
        )

    def _defer_counts(
        self, samples: ShotSamples, bit_columns: list[int | None] | None
    ) -> LazyValue:
        outcomes, counts = samples.rank_outcomes(self._context)
        bit_count = outcomes.shape[1] if bit_columns is None else len(bit_columns)

        def build_table(max_entries: int | None) -> dict[str, int]:
            bit_rows = outcomes[:max_entries]
            if bit_columns is not None:
                # An unmeasured bit reads an appended column of zeros.
                padded_rows = np.pad(bit_rows, ((0, 0), (0, 1)))
                columns = [-1 if column is None else column for column in bit_columns]
                bit_rows = padded_rows[:, columns]
            bitstrings = _format_bitstrings(bit_rows)
            return dict(zip(bitstrings, counts[:max_entries].tolist(), strict=True))

        def summarize_table() -> dict[str, Any]:
            top_counts = build_table(get_top_outcome_count(bit_count))
            return summarize_counts(top_counts, len(counts), int(counts.sum()))

        json_bytes = len(counts) * (bit_count + 5)
        return self._defer_value(
            lambda: [build_table(None)] * self._batch_size,
            summarize_table,
            value_count=len(counts),
            min_json_bytes=json_bytes,
            held_bytes=json_bytes + outcomes.nbytes,
        )

    def _defer_samples(self, samples: ShotSamples) -> LazyValue:
        def summarize_samples() -> Mapping[str, Any]:
            # A separate builder keeps the summary out of `value_count`.
            summary_builder = OutputRowBuilder("", 1, self._context)
            return summary_builder._defer_counts(samples, None).summarize()

        value_count = len(samples.row_indices) * samples.rows.shape[1]
        return self._defer_value(
            lambda: self._repeat_for_batch(samples.rows[samples.row_indices].tolist()),
            summarize_samples,
            value_count=value_count,
            min_json_bytes=2 * value_count,
            held_bytes=samples.rows.nbytes + samples.row_indices.nbytes,
        )

    def _defer_complex_array(self, values: NDArray[Any]) -> LazyValue:
        def render_pairs() -> Any:
            pairs = np.stack((values.real, values.imag), axis=-1)
            return self._repeat_for_batch(self._round_decimals(pairs, np.abs(pairs).max()))

        return self._defer_value(
            render_pairs,
            value_count=2 * values.size,
            min_json_bytes=10 * values.size,
            held_bytes=values.nbytes,
        )

    def build_rows(
        self, output_values: Sequence[tuple[OutputRequest, OutputValue]]
    ) -> list[OutputRow]:
        """Return the rows of all outputs, in order."""
        return [
            row
            for output, value in self._context.iterate_with_checks(output_values)
            for row in self._iterate_rows(output, value)
        ]

    def defer_term_rows(
        self, output_values: Sequence[tuple[OutputRequest, OutputValue]]
    ) -> LazyValue | None:
        """Return the rows lazily if all are terms and they exceed the response limit, else None."""
        paulis = [term.pauli for output, _ in output_values for term in output.terms]
        min_json_bytes = _MIN_TERM_ROW_BYTES * len(paulis)
        has_only_terms = all(output.terms for output, _ in output_values)
        if min_json_bytes <= self._context.settings.max_reply_bytes or not has_only_terms:
            return None

        def render_rows() -> list[OutputRow]:
            # This runs after the call has returned, so it does not check the deadline.
            return [
                row for output, value in output_values for row in self._iterate_rows(output, value)
            ]

        held_bytes = _BYTES_PER_TERM * len(paulis) + _BYTES_PER_FACTOR * sum(map(len, paulis))
        return LazyValue(min_json_bytes, held_bytes, render_rows)

    def _iterate_rows(self, output: OutputRequest, value: OutputValue) -> Iterator[OutputRow]:
        """Yield one row for each of the output's terms, or a single row if it has none."""
        kind = output.definition
        row: OutputRow = {
            "kind": output.kind,
            "wires": list(output.wires),
            "shots": output.shots,
            "value": None,
        }
        if output.basis:
            row["kind"] = f"{output.kind}_ps"
            row["pauli"] = format_pauli(output.basis)
        if output.name is not None:
            row["name"] = output.name
        standard_errors: list[float] = []
        if isinstance(value, ShotSamples):
            row["shots"] = len(value.row_indices)
        if isinstance(value, SampledEstimate):
            row["shots"] = value.shot_count
            standard_errors = _round_errors(value.standard_errors)
            if len(standard_errors) == 1:
                row["standard_error"] = standard_errors[0]
            else:
                row["standard_error"] = np.reshape(standard_errors, kind.value_shape).tolist()
            value = value.value

        match kind.value_format:
            case ValueFormat.DISTRIBUTION:
                assert isinstance(value, Distribution)
                row["value"] = self._defer_probabilities(value)
            case ValueFormat.BIT_ROWS:
                assert isinstance(value, ShotSamples)
                row["value"] = self._defer_samples(value)
            case ValueFormat.COUNTS:
                assert isinstance(value, ShotSamples)
                if output.bits is not None:
                    row["bits"] = [label for label, _ in output.bits]
                    row["wires"] = [wire for _, wire in output.bits]
                row["value"] = self._defer_counts(value, _get_bit_columns(output))
            case ValueFormat.COMPLEX_ARRAY:
                row["value"] = self._defer_complex_array(np.asarray(value))
                if output.bitstrings:
                    row["bitstrings"] = list(output.bitstrings)
            case ValueFormat.REAL_ARRAY:
                array = np.asarray(value).reshape(kind.value_shape)
                if kind.max_value is not None:
                    array = array.clip(0, kind.max_value)
                self.value_count += array.size * self._batch_size
                row["value"] = self._repeat_for_batch(self._round_decimals(array))
            case ValueFormat.TERMS | ValueFormat.TERMS_ON_REQUEST_WIRES:
                expectations = self._round_decimals(value)
                yield from self._iterate_term_rows(row, output, expectations, standard_errors)
                return
        yield row

    def compute_total(self, output: OutputRequest, value: OutputValue) -> ExpectationTotal:
        """Return the weighted sum of an output's terms, from the rounded values in its rows."""
        unrounded = value.value if isinstance(value, SampledEstimate) else value
        expectations = self._round_decimals(unrounded)
        weighted_sum = math.fsum(
            term.coefficient * expectation
            for term, expectation in zip(output.terms, expectations, strict=True)
        )
        total: ExpectationTotal = {"name": output.name, "value": float(f"{weighted_sum:.15g}")}
        if isinstance(value, SampledEstimate):
            total["standard_error"] = _round_errors([value.total_error])[0]
        return total

    def _iterate_term_rows(
        self,
        base_row: OutputRow,
        output: OutputRequest,
        expectations: list[float],
        standard_errors: list[float],
    ) -> Iterator[OutputRow]:
        self.value_count += len(expectations) * self._batch_size
        has_term_wires = output.definition.value_format is ValueFormat.TERMS
        for index, (term, expectation) in enumerate(zip(output.terms, expectations, strict=True)):
            if standard_errors:
                base_row["standard_error"] = standard_errors[index]
            yield {
                **base_row,
                "kind": "expectation_ps",
                "wires": get_pauli_wires(term.pauli) if has_term_wires else list(output.wires),
                "value": [expectation] * self._batch_size,
                "coefficient": term.coefficient,
                "pauli": format_pauli(term.pauli),
            }

"""Fit a response to its byte limit by moving whole fields into result resources."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import to_json

from ketlab.engine.options import TOP_OUTCOME_COUNT

StoreResult: TypeAlias = Callable[[Callable[[], bytes], int], str | None]
"""Store a JSON renderer, given the bytes it retains, and return its resource URI or None."""

_MIN_OMITTED_BYTES = 200  # an entry in `omitted` itself takes about half of this
# The longest list whose items are trimmed separately. A field is trimmed in preference to a larger
# one only if it has at least 1 / _MAX_FAN_OUT of that size.
_MAX_FAN_OUT = 16
_MAX_SUMMARY_CHARACTERS = 2400


@dataclass(frozen=True)
class LazyValue:
    """A response value that may be too large to send, so is rendered only if it could fit."""

    min_json_bytes: int  # lower bound on the rendered size
    held_bytes: int  # memory that `render` retains
    render: Callable[[], Any] | None  # None if the value is too large even to store
    summarize: Callable[[], Mapping[str, Any]] = field(default=dict)  # fields sent if omitted


class _Field(NamedTuple):
    """The response field `parent[key]`. `path` is its name in `omitted`."""

    json_bytes: int
    path: str
    parent: dict[str, Any]
    key: str


def get_top_outcome_count(bit_count: int) -> int:
    """Return the number of outcomes that a summary lists, for outcomes of `bit_count` bits."""
    return max(min(TOP_OUTCOME_COUNT, _MAX_SUMMARY_CHARACTERS // (bit_count + 16)), 1)


def summarize_counts(
    top_counts: Mapping[str, int], distinct_count: int, shots: int
) -> dict[str, Any]:
    """Return the fields that replace an omitted counts table."""
    return {
        "top": top_counts,
        "distinct": distinct_count,
        "top_probability": sum(top_counts.values()) / shots,
    }


class _ResponseTrimmer:
    """Moves fields from a response into the result store, and lists them in `omitted`."""

    def __init__(self, store_result: StoreResult) -> None:
        self._store_result = store_result
        self._removed_by_path: dict[str, tuple[dict[str, Any], str, Any]] = {}
        self.omitted: list[dict[str, Any]] = []

    def _record_omission(self, path: str, resource_uri: str | None) -> None:
        entry: dict[str, Any] = {"field": path, "resource": resource_uri}
        if resource_uri is None:
            entry["reason"] = "Too large to store. Request fewer wires or steps, or counts."
        self.omitted.append(entry)

    def omit_lazy_field(self, lazy_field: _Field, lazy_value: LazyValue) -> None:
        """Replace a lazy field with its summary, and store its renderer."""
        del lazy_field.parent[lazy_field.key]
        lazy_field.parent.update(lazy_value.summarize())
        resource_uri = None
        if render := lazy_value.render:
            resource_uri = self._store_result(lambda: to_json(render()), lazy_value.held_bytes)
        self._record_omission(lazy_field.path, resource_uri)

    def omit_field(self, path: str, parent: dict[str, Any], key: str) -> None:
        """Remove `parent[key]` and store its JSON."""
        self._restore_nested_fields(path)
        self._removed_by_path[path] = parent, key, parent[key]
        text = to_json(parent.pop(key))
        self._record_omission(path, self._store_result(lambda: text, len(text)))

    def _restore_nested_fields(self, path: str) -> None:
        """Undo the omissions inside the field at `path`, so that it is stored complete."""
        prefixes = (f"{path}.", f"{path}[")
        nested_paths = [other for other in self._removed_by_path if other.startswith(prefixes)]
        for nested_path in nested_paths:
            parent, key, value = self._removed_by_path.pop(nested_path)
            parent[key] = value
            self.omitted = [entry for entry in self.omitted if entry["field"] != nested_path]


def _iterate_fields(value: object, path: str) -> Iterator[_Field]:
    """Yield the fields directly inside an object, or inside the objects of a short list."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield _Field(len(to_json(item)), f"{path}.{key}".lstrip("."), value, key)
    elif isinstance(value, list) and len(value) <= _MAX_FAN_OUT:
        for index, item in enumerate(value):
            if isinstance(item, dict):
                yield from _iterate_fields(item, f"{path}[{index}]")


def _find_largest_field(response: dict[str, Any]) -> _Field:
    """Return the largest field, descending while one nested field is a large fraction of it."""
    by_size = attrgetter("json_bytes")
    top_level_fields = (entry for entry in _iterate_fields(response, "") if entry.key != "omitted")
    largest = max(top_level_fields, key=by_size)
    while True:
        nested_fields = _iterate_fields(largest.parent[largest.key], largest.path)
        nested = max(nested_fields, key=by_size, default=None)
        min_bytes = max(largest.json_bytes // _MAX_FAN_OUT, _MIN_OMITTED_BYTES)
        if nested is None or nested.json_bytes < min_bytes:
            return largest
        largest = nested


def _find_lazy_fields(response: dict[str, Any]) -> list[_Field]:
    """Return the lazy fields at the top level and in the rows of `outputs`, smallest first."""
    locations = [(key, response, key) for key in response]
    if isinstance(rows := response.get("outputs"), list):
        locations += [(f"outputs[{index}].value", row, "value") for index, row in enumerate(rows)]
    lazy_fields = [
        _Field(parent[key].min_json_bytes, path, parent, key)
        for path, parent, key in locations
        if isinstance(parent[key], LazyValue)
    ]
    return sorted(lazy_fields, key=attrgetter("json_bytes"))


def _render_lazy_fields(
    response: dict[str, Any], max_bytes: int, trimmer: _ResponseTrimmer
) -> list[tuple[_Field, LazyValue]]:
    """Render the lazy fields that could fit and omit the rest. Return the former, largest last."""
    remaining_bytes = max_bytes
    rendered_fields = []
    for lazy_field in _find_lazy_fields(response):
        _, path, parent, key = lazy_field
        lazy_value: LazyValue = parent[key]
        if lazy_value.render is None or lazy_value.min_json_bytes > remaining_bytes:
            trimmer.omit_lazy_field(lazy_field, lazy_value)
        else:
            parent[key] = lazy_value.render()
            rendered_field = _Field(len(to_json(parent[key])), path, parent, key)
            rendered_fields.append((rendered_field, lazy_value))
            remaining_bytes -= lazy_value.min_json_bytes
    return sorted(rendered_fields, key=lambda entry: entry[0].json_bytes)


def fit_response_to_limit(
    response: dict[str, Any], max_bytes: int, store_result: StoreResult
) -> bytes:
    """Trim `response` in place until its JSON is at most `max_bytes`, and return that JSON."""
    trimmer = _ResponseTrimmer(store_result)
    rendered_fields = _render_lazy_fields(response, max_bytes, trimmer)
    while True:
        if len(trimmer.omitted) > 2 and len(to_json(trimmer.omitted)) > max_bytes // 4:
            # The list of omissions is itself too large, so it becomes a resource too.
            wrapper = {"omitted": trimmer.omitted}
            trimmer.omitted = []
            trimmer.omit_field("omitted", wrapper, "omitted")
        if trimmer.omitted:
            response["omitted"] = trimmer.omitted
        text = to_json(response)
        if len(text) <= max_bytes:
            return text
        largest = _find_largest_field(response)
        largest_lazy_bytes = rendered_fields[-1][0].json_bytes if rendered_fields else 0
        if largest_lazy_bytes * _MAX_FAN_OUT > largest.json_bytes:
            trimmer.omit_lazy_field(*rendered_fields.pop())
        else:
            rendered_fields.clear()
            trimmer.omit_field(largest.path, largest.parent, largest.key)

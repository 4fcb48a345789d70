"""Small random mutations of text and JSON values."""

import copy
import json
import re

from tests.support.circuits import make_expression, make_symbol

_TOKEN = re.compile(r"\w+|\s+|.", re.S)
_EDGE_CASE_NUMBERS = (
    *("0", "1", "2", "-1", "3", "00", "-0.0", "0.5", "1.", ".5e1", "63", "64", "65", "4095"),
    *("4096", "65536", "1e18", "1e308", "1e-320", "1e999", "0x1f", "0b1_0", "1_0", "9" * 19),
    *("9" * 40, "9" * 400, "9" * 5000, "0" * 5000, "nan", "inf", "٣", "²", "１"),
)
_SPECIAL_TOKENS = (
    *"()[]{};,:@$#\"'\\+-*/%^&|!~=<>._ \t\n\r\0\x0b\x1c\x85\xa0\u2028\ufeffπµßİé−😀",
    *("**", "->", "==", "//", "/*", "*/", "```", "...", "\ud800", "{0}", "%s", "<b>", "$x$"),
)
_MATRIX = {"$tensor": {"dtype": "complex64", "shape": [2, 2], "data": [0, 1, 1, 0]}}
EDGE_CASE_VALUES = (
    *(None, True, False, 0, 1, 2, 3, -1, 7, 64, 4096, 2**31, 2**63, 2**64, 10**30, 10**400),
    *(0.0, -0.0, 1.0, 2.5, 5e-324, 1e-30, 1e30, 1e308, -1e308, float("nan"), float("inf")),
    *("", " ", "x", "0", "1e999", "null", "[", "[]", "{}", "\0", "a\nb", "\ud800", "$\\frac{$"),
    *("measure", "barrier", "reset", "any", "é" * 300, "circuit:0", "device:0", "file:a.qasm"),
    *([], [[]], [0], [0, 0], [1, 0], [None], ["a"], [[0, 1]], [[0, 1], [1, 0]], [{}], {}, {"": 1}),
    *(make_symbol("t"), make_expression("neg", 1e308), {"$complex": [0, 1]}, _MATRIX),
)


def mutate_text(rng, text, donor):
    """Mutate `text`. Inserted tokens come from `donor`, another text in the same language."""
    tokens, donor_tokens = _TOKEN.findall(text) or [""], _TOKEN.findall(donor) or [""]
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        start, donor_index = rng.randrange(len(tokens)), rng.randrange(len(donor_tokens))
        digit_indices = [index for index, token in enumerate(tokens) if token.isdigit()] or [start]
        span = slice(start, start + rng.choice((1, 1, 2, 8)))
        match rng.randrange(8):
            case 0:
                tokens[span] = [""]
            case 1:
                tokens[span] *= rng.choice((2, 2, 2, 3, 70))
            case 2:
                tokens[start] = donor_tokens[donor_index]
            case 3:
                tokens[start:start] = donor_tokens[donor_index : donor_index + rng.randint(1, 20)]
            case 4:
                tokens[start : start + rng.randrange(2)] = [rng.choice(_SPECIAL_TOKENS)]
            case 5:
                tokens[start] = rng.choice((tokens[start].swapcase(), rng.choice(tokens)))
            case 6 if rng.random() < 0.2:
                tokens[start:] = [""]
            case _:
                tokens[rng.choice(digit_indices)] = rng.choice(_EDGE_CASE_NUMBERS)
    return "".join(tokens)


def _iterate_slots(value):
    """Yield every (container, key) pair inside a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _iterate_slots(value[key])


def _perturb_value(rng, value):
    if isinstance(value, str):
        return mutate_text(rng, value, value)
    if isinstance(value, int | float):
        return rng.choice((value + 1, value - 1, -value, value * 1000, str(value), [value]))
    if isinstance(value, list):
        return rng.choice((value[::-1], value[1:], value + copy.deepcopy(value), [value]))
    return json.dumps(value)


def mutate_value(rng, value, donor):
    root, donor_slots = [copy.deepcopy(value)], list(_iterate_slots([donor]))
    for _ in range(rng.choice((1, 1, 1, 2, 3))):
        slots = list(_iterate_slots(root))
        parent, key = rng.choice(slots[1:] or slots)
        donor_parent, donor_key = rng.choice(donor_slots)
        match rng.randrange(8):
            case 0 if parent is not root:
                del parent[key]
            case 1:
                parent[key] = copy.deepcopy(donor_parent[donor_key])
            case 2 if isinstance(parent, dict):
                name = donor_key if isinstance(donor_key, str) else mutate_text(rng, key, key)
                parent[name] = copy.deepcopy(donor_parent[donor_key])
            case 3 | 4:
                parent[key] = _perturb_value(rng, parent[key])
            case _:
                parent[key] = copy.deepcopy(rng.choice(EDGE_CASE_VALUES))
    return root[0]


def mutate_input(rng, source, donor):
    """Mutate text, or a JSON value. One JSON value in ten is mutated as its serialized text."""
    if not isinstance(source, str) and rng.random() < 0.9:
        value = mutate_value(rng, source, donor)
        return json.dumps(value) if rng.random() < 0.2 else value
    text, donor_text = (
        item if isinstance(item, str) else json.dumps(item) for item in (source, donor)
    )
    return mutate_text(rng, text, donor_text)

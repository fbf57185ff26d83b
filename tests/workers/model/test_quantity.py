import math
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.model import HUGE, ModelError, format_quantity, parse_quantity
from workers.model.quantity import units

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
SUFFIXES = {"": 1, "n": Fraction(1, 10**9), "u": Fraction(1, 10**6), "m": Fraction(1, 1000)}
SUFFIXES |= {s: 1000 ** (i + 1) for i, s in enumerate("kMGTPE")}
SUFFIXES |= {f"{s}i": 1024 ** (i + 1) for i, s in enumerate("KMGTPE")}
SUFFIXES |= {"e3": 1000, "E-2": Fraction(1, 100), "e+0": 1}


@pytest.mark.parametrize(
    ("resource", "quantity", "expected"),
    [
        ("cpu", "100m", 100),
        ("cpu", 0.1, 100),
        ("cpu", 2, 2000),
        ("cpu", ".5", 500),
        ("cpu", "1n", 1),
        ("cpu", "1E", HUGE),
        ("memory", "1.5Gi", 3 * 2**29),
        ("memory", "1500m", 2),
        ("memory", "12e6", 12_000_000),
        ("memory", "50E", HUGE),
        ("memory", "1e999999999", HUGE),
        ("memory", "1e-999999999", 1),
        ("memory", "1e4294967299", 1000),  # the exponent wraps at 32 bits
        ("memory", "0" * 5000 + "1Ki", 1024),
        ("memory", "1e" + "0" * 5000 + "3", 1000),
        ("memory", "1." + "0" * 5000, 1),
        ("memory", "1." + "0" * 5000 + "1", 2),
        ("memory", "9" * 5000 + "500m", HUGE),
        ("memory", "9" * 5000, HUGE),
    ],
    ids=lambda value: str(value)[:20],
)
def test_quantities_round_up_and_are_capped(resource, quantity, expected):
    assert units(resource, parse_quantity(quantity)) == expected


@pytest.mark.parametrize("text", ["", "Gi", "1gb", "1K", "1 Gi", "1e", "--1", "\u0663", math.inf])
def test_junk_is_refused(text):
    with pytest.raises(ModelError, match="not a quantity"):
        parse_quantity(text)


@seeded
@given(st.integers(0, 10**20), st.text("0123456789", max_size=12), st.sampled_from([*SUFFIXES]))
def test_a_quantity_is_read_exactly(whole, fraction, suffix):
    exact = Fraction(f"{whole}.{fraction}0") * SUFFIXES[suffix]
    assert parse_quantity(f"{whole}.{fraction}{suffix}") == math.ceil(exact * 10**9)


@seeded
@given(st.text("0123456789.+-eEinumkKMGTP \x00", max_size=12))
def test_any_text_is_a_number_or_a_model_error(text):
    try:
        assert isinstance(parse_quantity(text), int)
    except ModelError as error:
        assert "not a quantity" in str(error)


@seeded
@given(st.sampled_from(["cpu", "memory", "a.io/gpu"]), st.integers(0, 2**20), st.integers(0, 40))
def test_formatting_loses_nothing(resource, base, shift):
    value = base << shift
    assert units(resource, parse_quantity(format_quantity(resource, value))) == value

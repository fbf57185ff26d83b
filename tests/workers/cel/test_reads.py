"""A selector gives the same result on a device that has only what the selector can read."""

import random

import pytest

from workers.cel.program import compile_selector
from workers.model.devices import Attribute, Capacity, Properties

ANY = None
CASES = {
    'device.driver == "a.example" && !device.allowMultipleAllocations': "",
    '$A.model == "x" || $C.memory.sign() == 1': "memory model",
    '$A["model"] == "x" && has($A.numa) && "uuid" in $A': "model numa uuid",
    '$A.?model.orValue("") == $A[?"numa"].orValue("")': "model numa",
    'device.attributes[device.driver].model == "x"': "model",
    'device.attributes[$A.model + ".example"].numa == "x"': "model numa",
    'has(device.attributes.other) && device.attributes[?"b.example"].numa.hasValue()': "numa",
    'cel.bind(g, $A, cel.bind(h, g, h.model == "x"))': "model",
    'cel.bind(all, device.attributes, all["b.example"].numa == "x")': "numa",
    '["x", "y"].exists(device, device == "x") && ["b"].all(m, m == $A.model)': "model",
    'cel.bind(g, $A, [{"uuid": 1}].all(g, g.uuid == 1))': "",
    "size($A) == 2": ANY,
    '$A["mo" + "del"] == "x"': ANY,
    "$A.model in $A": ANY,
    '$A.exists(name, $A[name] == "x")': ANY,
    '"b.example" in device.attributes': ANY,
    "device.attributes.all(domain, domain == device.driver)": ANY,
    'has(device["attributes"]["b.example"].numa)': ANY,
    'has(device.?attributes.value()["b.example"].numa)': ANY,
    '[$A][0].model == "x"': ANY,
    '(true ? $A : {}).model == "x"': ANY,
    'size(cel.bind(g, $A, g)) == 2 || $A == {"model": "x"}': ANY,
    'size(.device.attributes["a.example"]) == 1': ANY,
}


def program_of(text):
    text = text.replace("$A", 'device.attributes["a.example"]')
    return compile_selector(text.replace("$C", 'device.capacity["a.example"]'))


@pytest.mark.parametrize(("selector", "names"), CASES.items())
def test_the_names_that_a_selector_reads(selector, names):
    reads = program_of(selector).reads
    assert (reads if reads is ANY else " ".join(sorted(reads))) == names


@pytest.mark.parametrize("selector", [text for text, names in CASES.items() if names is not ANY])
def test_the_rest_makes_no_difference(selector):
    dice, program = random.Random(selector), program_of(selector)
    names = [f"{domain}.example/{name}" for domain in "ab" for name in ("model", "numa", "uuid")]
    for _ in range(50):
        attributes = [Attribute(name, "string", dice.choice("xb")) for name in names]
        capacities = [Capacity(name, 1) for name in ("memory", "a.example/cores")]
        device = Properties(
            "a.example",
            tuple(each for each in attributes if dice.random() < 0.6),
            tuple(each for each in capacities if dice.random() < 0.6),
        )
        assert program.run(device.with_only(program.reads)) == program.run(device)

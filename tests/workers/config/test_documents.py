import codecs
import io
import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from workers.config import documents, validation
from workers.config.errors import FieldError, InputError, field_error

TEXT = "# café\nname: web\nports:\n- 80\n"
VALUE = {"name": "web", "ports": ["80"]}


def read(data, limit=documents.MAX_BYTES):
    data = data.encode() if isinstance(data, str) else data
    text = documents.read_stream(io.BytesIO(data), "f", limit)
    return [document.value for document in documents.parse(text, "f")]


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        TEXT.encode("cp1252"),
        TEXT + "\x1a",
        f"---\n# nothing\n---\n\ufeff{TEXT}...\n---\n",
        '{\n\t"name": "web",\n\t"ports": [80]\n}',
        '\ufeff{"name": "web", "ports": [80,],}',
        "{name: web, ports: [80]}  # flow style",
        "<<: [{name: db, ports: [80]}, {ports: [1]}]\nname: web",
        "<<: {name: db, ports: [80]}\n<<: {name: web}",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(data):
    assert read(data) == [VALUE]


def test_several_documents():
    assert read("a: b\n---\n---\nc: d") == [{"a": "b"}, {"c": "d"}]
    assert read('{"a": "b"}\n{"c": "d"}\n') == [{"a": "b"}, {"c": "d"}]
    assert read('{"a": "b"}\n---\n{"c": "d"}\n') == [{"a": "b"}, {"c": "d"}]
    assert read("") == []


@pytest.mark.parametrize(
    ("written", "target", "expected"),
    [
        ("1.10", str, "1.10"),
        ("no", str, "no"),
        ("007", str, "007"),
        ("2025-01-31", str, "2025-01-31"),
        ("no", bool, False),
        ("0644", int, 420),
        ("0x10", int, 16),
        ("1e3", int, 1000),
        ("3.0", int, 3),
        ("'3'", int, 3),
        (".5", float, 0.5),
        ("http", int | str, "http"),
        ("no", int | str, "no"),
        ("80", int | str, 80),
        ("'80'", int | str, "80"),
        ("[a, null]", list[str], ["a", ""]),
    ],
)
def test_the_field_decides_what_an_unquoted_scalar_is(written, target, expected):
    [document] = read(f"value: {written}")
    typed = validation.check(document["value"], target)
    assert (typed, type(typed)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "value", "remark"),
    [
        ("a:\n  - b: 1\n    b: 2\n", {"a": [{"b": "2"}]}, "f:3: a[0].b: duplicate key"),
        ("kind: A\nkind: B", {"kind": "B"}, 'f:2: kind: duplicate key (is a "---" missing?)'),
        ('{"a": 1,\n "a": 2}', {"a": "2"}, "f:2: a: duplicate key"),
        ('{"a": 1}\n{"b": 1, "b": 2}', {"b": "2"}, 'f: duplicate key "b"'),
    ],
)
def test_the_last_of_two_equal_keys_wins(text, value, remark):
    document = documents.parse(text, "f")[-1]
    assert (document.value, document.duplicates) == (value, [remark])


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 200))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a:\n\tb: 1\n", "f:2: not valid YAML: .* not tabs"),
        ("a:\xa0b\nc: d\n", "f:2: .*no-break spaces"),
        ("```yaml\na: b\n```", "f:1: .*code fence"),
        ('// mine\n{\n"a": 1}', "f:1: .*a comment starts with #"),
        ("a: {{ .Values.x }}\n", "f:1: .*template"),
        ('{"a": 1\n "b": 2}', "f:2: not valid JSON at column 2"),
        ("a: !!python/object/apply:os.getcwd []", "f:1: the tag .* is not supported"),
        ("a: &loop [*loop]", 'f:1: alias "loop" has no complete anchor'),
        (b"a: 1\n\x01\x02", "f:2: not text"),
        pytest.param(LAUGHS, "limit of 1,000,000 values", id="laughs"),
        pytest.param("[" + "0," * 5_000_001, "limit of 5,000,000", id="tiny values"),
        pytest.param(TOWER, "more than 100 levels", id="tower of aliases"),
        pytest.param("a: " + "[" * 200_000, "more than 100 levels", id="deep YAML"),
        pytest.param("[" * 200_000, "more than 100 levels", id="deep JSON"),
        pytest.param("[" * 101 + "]" * 101, "more than 100 levels", id="just too deep"),
        pytest.param(
            f"a: &a {'x' * 64_000}\nb: [{'*a,' * 2000}]", "limit of 1,000,000", id="long string"
        ),
    ],
)
def test_refusals(data, message):
    with pytest.raises(InputError, match=message):
        read(data)


def test_limits_are_inclusive():
    assert read("[" * 100 + "]" * 100)
    assert read("- " * 100 + "x")
    assert read("#" * 2**20, limit=2**20) == []
    with pytest.raises(InputError, match="larger than the limit of 1 MiB"):
        read("#" * (2**20 + 1), limit=2**20)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("x: 1\n---\n---\nskip: {a: [1, {b: 2}]}\na:\n- [1]\n- c: 1\n  b: 2\n", 8),
        ('{"x": 1}\n{\n "a": [\n  [1],\n  {"b": 2}]}', 5),
        ("x: 1\n---\nz: 1\na: []", 4),  # the nearest part of the path that is written
    ],
)
def test_an_error_names_the_line_of_its_field(text, line):
    error = documents.parse(text, "f")[-1].error(FieldError(("a", 1, "b"), "wrong\x1b[2J"), "Pod p")
    assert str(error) == f"f:{line}: Pod p: a[1].b: wrong\\x1b[2J"


def test_a_path_survives_the_models_message():
    fault = field_error(ValueError("spec.containers[10].name: is wrong"), ("items", 0))
    assert (fault.path, fault.problem) == (
        ("items", 0, "spec", "containers", 10, "name"),
        "is wrong",
    )


words = st.text(st.characters(codec="utf-8"), max_size=8)
values = st.recursive(
    words,
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.dictionaries(words.filter(lambda key: key != "<<"), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(values)
def test_what_other_writers_write_is_read_back(value):
    assert read(yaml.safe_dump([value])) == [[value]]
    assert read(json.dumps([value])) == [[value]]


PIECES = [*"{}[]:,-?&*!|>'\"#%\t\n\x00a1 ", ": ", "- ", "---\n", "<<: ", "&a ", "*a", "\\ud800"]


@settings(derandomize=True, max_examples=600, deadline=None, database=None)
@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join) | st.binary(max_size=12))
def test_any_input_is_read_or_refused_in_one_line(data):
    try:
        read(data)
    except InputError as error:
        assert str(error).startswith("f:")
        assert str(error).isprintable()

"""Selectors, against one device."""

import subprocess
import sys

import pytest

from workers.cel.evaluation import evaluate
from workers.model.devices import Attribute, Capacity, Properties
from workers.model.quantity import parse_quantity

GPU = Properties(
    "gpu.example",
    (
        Attribute("gpu.example/model", "string", "A100-80"),
        Attribute("gpu.example/cores", "int", 108),
        Attribute("gpu.example/mig", "bool", True),
        Attribute("gpu.example/driver", "version", "1.10.0-rc.2+build"),
        Attribute("pci.example/root", "string", "pci0"),
    ),
    (Capacity("memory", parse_quantity("80Gi")),),
)


def result(selector):
    selector = selector.replace("$A", 'device.attributes["gpu.example"]')
    return evaluate(selector.replace("$C", "device.capacity['gpu.example']"), GPU)


@pytest.mark.parametrize(
    "selector",
    [
        'device.driver == "gpu.example" && !device.allowMultipleAllocations',
        '$A.model.lowerAscii().startsWith("a100") && $A.mig && $A.cores > 107.5',
        'device.attributes["pci.example"].root == "pci0"',
        "device.attributes[device.driver].cores == 108",
        '!has(device.attributes["other.example"].x) && !has(device.attributes.other.x)',
        '!("other.example" in device.attributes && device.attributes["other.example"].x)',
        'device.attributes.all(d, d.endsWith(".example")) && size(device.attributes) == 2',
        '"device.attributes[".size() == 18 // it\'s text',
        "$A.absent == 1 || true",
        "$A.?absent.orValue(7) == 7",
        "cel.bind(gpu, $A, gpu.cores in [54, 108])",
        '$C.memory == quantity("81920Mi") && $C.memory.compareTo(quantity("80G")) == 1',
        '$C.memory.sub(quantity("79Gi")).add(1).asInteger() == 1073741825',
        '!quantity("1500m").isInteger() && quantity("-1").sign() == -1 && !isQuantity("1x")',
        '$A.driver.isGreaterThan(semver("1.9.0")) && $A.driver.isLessThan(semver("1.10.0"))',
        '$A.driver.isLessThan(semver("1.10.0-rc.10")) && $A.driver == semver("1.10.0-rc.2")',
        '$A.driver.minor() == 10 && !isSemver("v1.2") && semver("v1.02", true) == semver("1.2.0")',
        '$A.model.matches("^A[0-9]+") && $A.model.findAll("[0-9]+") == ["100", "80"]',
        '$A.model.find("[[:digit:]]+") == "100" && $A.model.indexOf("-") == 4',
        "[1, 2, 2].isSorted() && [1, 2].sum() == 3 && [1, 2, 2].lastIndexOf(2) == 2",
        'sets.contains(["a", "b"], ["b"]) && !sets.intersects([1], [2])',
        'url("https://a.example:80/x?k=v").getQuery()["k"] == ["v"] && !isURL("x")',
        'cidr("10.0.0.1/8").containsIP("10.1.1.1") && string(ip("::01")) == "::1"',
        'ip.isCanonical("10.0.0.1") && cidr("10.0.0.1/8").masked() == cidr("10.0.0.0/8")',
        '!isCIDR("10.0.0.0/+8") && !isURL("http://a:b/") && !isURL("/%zz") && !isURL("//a\\n")',
        'cel.bind(u, url("x://Host:080/(a)"), u.getHostname() + u.getPort() == "Host080")',
        'url("x://[::1]/a b").getEscapedPath() == "/a%20b" && url("/!").getEscapedPath() == "/!"',
        '"abc".findAll("b*") == ["", "b", ""] && !isSemver("1.2-rc", true) && isQuantity("Gi")',
        "1 < 1.5 && $A.model.includes('A100-80') && [1, 2].includes(2) && ![1].includes(true)",
        # Two variables
        "device.attributes.all(domain, named, named.exists(name, value, name.size() > 3))",
        '$A.exists_one(name, value, value == 108) && !$A.existsOne(name, value, name != "mig")',
        "[5, 6].exists_one(i, x, [6, 7].exists_one(j, y, x == y && i == 1 && j == 0))",
        "[5, 6, 7].transformList(i, x, i != 1, i * x) == [0, 14]",
        '$C.transformMap(name, amount, amount.add(amount)) == {"memory": quantity("160Gi")}',
        '["a", "b"].transformMapEntry(i, x, {x: i}) == {"a": 0, "b": 1}',
        # Unknown domains
        "cel.bind(all, device.attributes, size(all[device.driver + '.other']) == 0)",
        "cel.bind(d, device, d.capacity.other == {} && has(d.capacity.other))",
        'device.attributes[?"other"].hasValue() && !device.attributes.?other.?x.hasValue()',
        '[{"attributes": {}}].all(device, !has(device.attributes.other))',
        # Optional results
        "!format.dns1123Label().validate($A.model.lowerAscii()).hasValue()",
        'format.named("uuid").value().validate($A.model).value() == ["invalid uuid"]',
        '!format.named("colour").hasValue() && format.named("uri") == optional.of(format.uri())',
        "[$A.?cores, $A.?absent].unwrapOpt() == [108] && optional.unwrap([$A.?absent]) == []",
    ],
)
def test_true(selector):
    assert result(selector) is True


@pytest.mark.parametrize(
    ("selector", "error"),
    [
        ("$A.absent == 1", "CEL runtime error: no such key: absent"),
        ('device.attributes["other.example"].x', "CEL runtime error: no such key: x"),
        ("$A.cores", "not bool"),
        ('$C.memory == quantity("lots")', "'lots' is not a quantity"),
        ("$C.memory.isLessThan($A.driver)", "no such overload"),
        ("lists.range(99999).all(x, x >= 0)", "CEL runtime error"),
        ("[1, 1].transformMapEntry(i, x, {x: i}) == {}", "key 1 already exists"),
        ("[0, 1].exists_one(i, x, 1 / x == 1)", "divide by zero"),
        ("$A.?cores", "CEL runtime error"),
        ("$A.model.shout()", "(string).shout()"),
        ("$A.all(name, name, true)", "CEL compile error"),
        ("", "CEL compile error"),
    ],
)
def test_errors(selector, error):
    assert error in result(selector)


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("dns1123Label", ["0a", "a" * 63], ["", "a-", "A", "a.b", "a" * 64]),
        ("dns1035Label", ["a0"], ["0a"]),
        ("dns1123Subdomain", ["a.b", "a" * 253], ["a..b", "a" * 254]),
        ("dns1123LabelPrefix", ["a", "a-"], ["-", "a.b-"]),
        ("dns1035LabelPrefix", ["a-"], ["0a-"]),
        ("dns1123SubdomainPrefix", ["a.b-"], ["a."]),
        ("qualifiedName", ["A_b", "a.b/C"], ["", "/a", "A/b", "a/b/c"]),
        ("labelValue", ["", "A.b"], ["a/b"]),
        ("uri", ["/a", "x://a"], ["a"]),
        ("uuid", ["aB" * 16, "00000000-0000-0000-0000-000000000000"], ["a" * 31]),
        ("byte", ["YQ==", "YWI=", "a+/b"], ["", "YQ", "a-_b"]),
        ("date", ["2024-02-29"], ["2023-02-29", "20240229"]),
        ("datetime", ["2024-02-29t23:59:59.5+01:00"], ["2024-02-29T24:00:00Z", "2024-02-29"]),
    ],
)
def test_formats(name, valid, invalid):
    refused = f"{valid + invalid}.filter(text, format.{name}().validate(text).hasValue())"
    assert result(f"{refused} == {invalid}") is True


def test_the_runtime_is_not_loaded_with_the_plugin():
    code = "import sys, workers.plugins.dynamic_resources; print('cel_expr_python' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"

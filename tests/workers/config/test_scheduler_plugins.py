"""Files in the shapes that scheduler-plugins' manifests, chart and guides have had."""

import re

import pytest

from tests.workers.config.test_configuration import HEADER, args, plugins
from workers.config import ConfigError, loads
from workers.engine import default_config

DEFAULT = default_config("berth").profiles["berth"]
GANGS, QUOTAS, ALL = "[{name: Coscheduling}]", "[{name: CapacityScheduling}]", "[{name: '*'}]"
STEPS = ("preFilter", "postFilter", "permit", "reserve", "postBind")


def read(text):
    """The profile, and the last steps of each path that is warned about."""
    loaded = loads(HEADER + text)
    paths = [re.search(r"\[0\]\.(\S+) has no effect", each)[1] for each in loaded.warnings]
    return loaded.config.profiles["berth"], [path.removeprefix("plugins.") for path in paths]


def at(**points):
    return plugins("{" + ", ".join(f"{name}: {{{text}}}" for name, text in points.items()) + "}")


@pytest.mark.parametrize(
    ("text", "idle"),
    [
        (at(multiPoint=f"enabled: {GANGS}, disabled: [{{name: PrioritySort}}]"), []),
        (at(multiPoint=f"enabled: {GANGS}, disabled: null"), []),
        (
            at(multiPoint=f"enabled: {GANGS}", queueSort=f"enabled: {GANGS}, disabled: {ALL}"),
            ["queueSort.enabled[0]"],
        ),
        (
            at(**dict.fromkeys(STEPS, f"enabled: {GANGS}")),
            ["postFilter.enabled[0]", "reserve.enabled[0]", "postBind.enabled[0]"],
        ),
        (at(multiPoint=f"enabled: {QUOTAS}", postFilter=f"enabled: {QUOTAS}, disabled: {ALL}"), []),
        (at(preFilter=f"enabled: {QUOTAS}", reserve=f"enabled: {QUOTAS}"), ["reserve.enabled[0]"]),
        (at(queueSort=f"enabled: [{{name: QOSSort}}], disabled: {ALL}"), ["queueSort.enabled[0]"]),
        (at(score="disabled: [{name: Peaks}, {name: NetworkOverhead}]"), []),
        (
            at(
                multiPoint="disabled: [{name: PrioritySort}], enabled: [{name: Coscheduling}, "
                "{name: CapacityScheduling}, {name: NodeResourceTopologyMatch}, "
                "{name: NodeResourcesAllocatable}]"
            ),
            ["multiPoint.enabled[2]", "multiPoint.enabled[3]"],
        ),
        (args("NodeResourcesAllocatable", "{mode: Least}"), ["pluginConfig[0]"]),
    ],
)
def test_they_mean_the_default_profile_and_what_is_idle_is_named(text, idle):
    assert read(text) == (DEFAULT, idle)


def test_coschedulings_arguments():
    written = "{permitWaitingTimeSeconds: 7, podGroupBackoffSeconds: 2}"
    profile, idle = read(args("Coscheduling", written))
    assert profile.args["Coscheduling"].permit_waiting_time_seconds == 7
    assert idle == ["pluginConfig[0].args.podGroupBackoffSeconds"]


def test_quotas_named_only_at_prefilter_are_enforced():
    profile, _ = read(at(multiPoint=f"disabled: {QUOTAS}", preFilter=f"enabled: {QUOTAS}"))
    assert "CapacityScheduling" in profile.filters


def test_what_is_disabled_by_name_stays_off():
    text = at(postFilter=f"enabled: {QUOTAS}, disabled: [{{name: DefaultPreemption}}]")
    off = set(DEFAULT.post_filters) - set(read(text)[0].post_filters)
    assert off == {"DefaultPreemption", "Defragmentation", "FairShare"}
    assert read(at(postFilter=f"disabled: {ALL}"))[0].post_filters == ()


@pytest.mark.parametrize("name", ["PreemptionToleration", "NetworkOverhead"])
def test_a_missing_plugin_that_enforces_a_rule_is_refused(name):
    with pytest.raises(ConfigError, match=f"Berth lacks scheduler-plugins' {name}; remove it if"):
        read(at(multiPoint=f"enabled: [{{name: {name}}}]"))

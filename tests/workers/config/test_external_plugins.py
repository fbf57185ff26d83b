"""Plugins of installed packages, named in a configuration."""

import importlib

import pytest

from workers.config import ConfigError, loads
from workers.engine import registry

PLUGIN = """
from workers.framework.plugin import Plugin
from workers.framework.api import Score
from workers.framework.args import Args

class PoolArgs(Args, frozen=True):
    pool_name: str = ""
    bonus: int | str = 0

class Pool(Score[str]):
    pass

PLUGIN = Plugin("PreferPool", score=Pool, args=PoolArgs)
"""


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    (tmp_path / "pool_plugin.py").write_text(PLUGIN)
    info = tmp_path / "pool_plugin-1.2.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: pool-plugin\nVersion: 1.2\n")
    (info / "entry_points.txt").write_text(
        "[berth.plugins]\nPreferPool = pool_plugin:PLUGIN\nBroken = no_such_module:PLUGIN\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    registry.cache_clear()
    yield
    registry.cache_clear()


def load(name, args="{}", point="multiPoint"):
    return loads(f"""
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    profiles:
    - plugins: {{{point}: {{enabled: [{{name: {name}, weight: 4}}]}}}}
      pluginConfig: [{{name: {name}, args: {args}}}]""").config


def test_it_is_enabled_and_configured_like_a_built_in_one():
    config = load("PreferPool", "{poolName: 2025, bonus: 7}")
    profile = config.profiles["berth"]
    assert (profile.scores["PreferPool"], "PreferPool" in profile.filters) == (4, False)
    args = profile.args_of("PreferPool")
    assert (args.pool_name, args.bonus) == ("2025", 7)
    assert config.external_plugins == {"PreferPool": "1.2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("PreferPol",), 'did you mean "PreferPool"'),
        (("PreferPool", "{pool_name: a}"), 'did you mean "poolName"'),
        (("PreferPool", "{}", "filter"), "has no filter step"),
        (("Broken",), r"enabled\[0\].name: plugin Broken .* cannot be imported"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ConfigError, match=message):
        load(*arguments)

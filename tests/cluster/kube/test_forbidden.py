"""Forbidden is not absent. An account without roles gets the answers of a starting API server."""

import asyncio
from uuid import uuid4

import pytest

from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials
from cluster.kube.reflector import ABSENT
from cluster.kube.resources import list_all
from cluster.kube.version import UnknownVersion, read_version
from cluster.lab.sandbox import gangs, objects
from cluster.lab.sandbox.api import Api
from cluster.lab.sandbox.waiting import wait_until
from cluster.simulate import live
from cluster.simulate.objects import Inventory
from tests.cluster.kube.following import Store, following, until
from workers.engine import default_config
from workers.model import KINDS

QUOTAS = default_config("berth").kinds["ElasticQuota"]
NOT_INSTALLED = QUOTAS._replace(path="/apis/scheduling.x-k8s.io/v1alpha1/widgets")
LONG = 40  # refusals: far more than it takes to believe one


class Account:
    def __init__(self, sandbox):
        self._api, self._name = sandbox.api, f"reader-{uuid4()}"
        named = {"metadata": {"name": self._name}}
        role = {"kind": "ClusterRole", "name": self._name}
        subjects = [{"kind": "ServiceAccount", "name": self._name, "namespace": "default"}]
        self._api.create({"kind": "ServiceAccount", **named})
        self._api.create({"kind": "ClusterRole", **named})
        self._api.create(
            {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": subjects, **named}
        )
        token = sandbox.service_account_token(self._name)
        self.kubeconfig = sandbox.write_kubeconfig(self._name, token)

    def may_read(self, *plurals):
        mark = str(uuid4())  # shows when the server has taken this very change in
        rule = {"apiGroups": ["*"], "resources": [*plurals, mark], "verbs": ["list", "watch"]}
        self._api.patch("ClusterRole", self._name, {"rules": [rule]})
        own = Api.from_kubeconfig(self.kubeconfig)
        review = {"spec": {"resourceAttributes": {"resource": mark, "verb": "list"}}}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        wait_until(lambda: own.request("POST", path, review)["status"]["allowed"], "the role")
        own.close()

    def ask(self, question, on_answer=lambda status: None):
        async def run():
            credentials = Credentials(self.kubeconfig)
            async with ApiClient(credentials, observe=lambda _, code: on_answer(code)) as client:
                return await question(client)

        return asyncio.run(run())


class Versions(Store):
    def __init__(self):
        super().__init__()
        self.versions = []

    def listed(self, kind, records, version):
        super().listed(kind, records, version)
        self.versions.append(version)


@pytest.fixture
def account(sandbox, monkeypatch):
    monkeypatch.setattr("cluster.kube.reflector.LOOK_AGAIN_EVERY", 0.02)
    monkeypatch.setattr("cluster.kube.reflector._LONGEST_PAUSE", 0.02)
    monkeypatch.setattr("cluster.kube.resources.OPTIONAL_WAIT", 0.2)
    sandbox.api.create(gangs.elastic_quota("default", max={"cpu": 1}))
    return Account(sandbox)


async def refused_for_long(answers):
    answers.clear()
    await until(lambda: answers.count(403) > LONG)


@pytest.mark.parametrize("left", [(), ("nodes",)], ids=["starting server", "withdrawn right"])
def test_a_kind_that_was_served_stays_as_last_seen(account, api, caplog, left):
    async def follow():
        store, answers = Versions(), []
        async with following(account.kubeconfig, QUOTAS, store, answers) as (_, reflector):
            await until(lambda: store.records)
            account.may_read(*left)
            reflector.reconnect()
            await refused_for_long(answers)
            assert list(store.records) == ["default/default"] and ABSENT not in store.versions
            assert caplog.text.count("Cannot follow the optional kind ElasticQuota") == 1
            api.delete(gangs.ELASTIC_QUOTA, "default")
            account.may_read("nodes", "elasticquotas")
            await until(lambda: not store.records)

    account.may_read("nodes", "elasticquotas")
    asyncio.run(follow())


def test_a_first_list_is_awaited_while_everything_is_forbidden(account):
    async def follow():
        store, answers = Versions(), []
        async with following(account.kubeconfig, QUOTAS, store, answers) as (client, _):
            await client.request("GET", "/version")  # an answer from before the restart
            await refused_for_long(answers)
            assert not store.versions
            account.may_read("nodes", "elasticquotas")
            await until(lambda: store.versions)
            assert list(store.records) == ["default/default"]

    asyncio.run(follow())


def test_a_kind_that_was_absent_is_not_said_to_be_so_still(account):
    """Its definition may have been installed just before the restart."""

    async def follow():
        store, answers = Versions(), []
        async with following(account.kubeconfig, NOT_INSTALLED, store, answers):
            await until(lambda: store.versions)
            account.may_read()
            await until(lambda: 403 in answers)
            store.versions.clear()
            await refused_for_long(answers)
            assert not store.versions
            account.may_read("nodes")
            await until(lambda: ABSENT in store.versions)

    account.may_read("nodes", "widgets")
    asyncio.run(follow())


def test_a_missing_right_is_believed_and_logged_once_only_for_an_optional_kind(account, caplog):
    async def follow():
        store, answers = Versions(), []
        async with following(account.kubeconfig, QUOTAS, store, answers) as (_, reflector):
            await until(lambda: len(store.versions) > 3)
            assert (set(store.versions), reflector.failing_since) == ({ABSENT}, None)
            assert caplog.text.count("Going on without any ElasticQuota") == 1
        store = Versions()
        async with following(account.kubeconfig, KINDS["Pod"], store) as (_, reflector):
            await until(lambda: reflector.failing_since)
            assert not store.versions

    account.may_read("nodes")
    asyncio.run(follow())


async def list_quotas(client):
    return [obj["metadata"]["name"] async for _, obj in list_all(client, [QUOTAS])]


def test_a_single_reading_fails_while_everything_is_forbidden(account, caplog):
    with pytest.raises(ApiError, match="nodes is forbidden"):
        account.ask(list_quotas)
    account.may_read("nodes")
    assert account.ask(list_quotas) == []
    assert "Going on without any ElasticQuota" in caplog.text


def test_a_single_reading_asks_again_once_the_nodes_are_served(account):
    def start_serving(status):
        account.may_read("nodes", "elasticquotas")

    assert account.ask(list_quotas, start_serving) == ["default"]


def test_a_live_simulation_fails_if_the_server_restarts_under_it(account, api):
    api.create(objects.node("n"))
    inventory = Inventory()
    inventory.plugin_kinds = {QUOTAS.name: QUOTAS}

    def restart(status):
        if status == 403:
            account.may_read()

    account.may_read(*(kind.plural for kind in live.KINDS.values()))
    with pytest.raises(ApiError, match="nodes is forbidden"):
        account.ask(lambda client: live.read(client, inventory), restart)


def test_the_version_is_unknown_only_if_the_nodes_are_served(account, api):
    public = [
        api.get("ClusterRoleBinding", f"system:{n}") for n in ("discovery", "public-info-viewer")
    ]

    def refusal():
        try:
            account.ask(read_version)
        except (ApiError, UnknownVersion) as error:
            return type(error)

    try:
        for binding in public:
            api.delete("ClusterRoleBinding", binding["metadata"]["name"])
        assert wait_until(refusal, "the version to be hidden") is ApiError
        account.may_read("nodes")
        assert refusal() is UnknownVersion
    finally:
        api.create_missing(
            each | {"metadata": {"name": each["metadata"]["name"]}} for each in public
        )

"""The status page of a real standby, in a real browser."""

import asyncio
import re

import pytest
import urllib3
from selenium.webdriver.common.by import By

from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.processes import free_port
from cluster.lab.sandbox.waiting import wait_until
from cluster.observe.pod_trace import trace_id
from cluster.page.budget import Budget, Busy
from tests.e2e import storage
from tests.support.browser import browser
from tests.workers.engine.scene import edit

JAEGER = f"http://127.0.0.1:{free_port()}"  # where nothing listens
MARKUP = "<img src=x onerror=alert(1)>"
ADD_TO_STATUS = """
    const [added, json] = [arguments[0], Response.prototype.json];
    Response.prototype.json = async function () { return { ...(await json.call(this)), ...added } };
"""


@pytest.fixture(scope="module")
def standby(module_sandbox):
    sandbox = module_sandbox
    sandbox.api.create_many([o.node("n1", 2), o.node("n2", 2, taints=[o.taint("gpu")])])
    sandbox.start_berth(1, 1, ["--jaeger-url", JAEGER])
    return sandbox.start_replica("standby", "--id", MARKUP, "--jaeger-url", JAEGER).wait_ready()


def test_a_browser_shows_the_cluster_and_follows_it(module_sandbox, standby):
    sandbox, api = module_sandbox, module_sandbox.api
    big = api.create(o.pod("big", "2200m"))
    api.create(o.pod("huge", 99))
    sandbox.wait_unschedulable("big")

    with browser() as page:

        def text(selector):
            return page.execute_script(
                "return document.querySelector(arguments[0]).innerText", selector
            )

        def shows(selector, pattern):
            wait_until(lambda: re.search(pattern, text(selector)), f"{pattern} in {selector}")

        page.get(standby.ui_url)
        leader = sandbox.leader()
        shows("#headline", f"^{leader.id} leads, epoch \\d+$")
        shows("#replicas", f"{re.escape(MARKUP)}\\s+standby")
        assert page.find_elements(By.CSS_SELECTOR, "main img") == []
        shows("#workers", r"synced\s+[1-9]")
        shows("#unschedulable", "^2$")
        shows(
            "#pods", r"(?s)2 Unschedulable\s+Insufficient cpu, had untol.*default/big.*default/huge"
        )

        page.get(f"{standby.ui_url}#pod=default/huge")  # which does not load the page again
        shows("#explanation", "^default/huge")

        page.find_element(By.ID, "search").send_keys("big")
        wait_until(lambda: "huge" not in text("#pods"), "the filter")
        page.find_element(By.CSS_SELECTOR, "#pods button").click()
        shows("#explanation", "lacks 200m cpu")
        shows("#story", "(?s)^default/big.*Jaeger could not be asked.*If it has a trace")
        link = page.find_element(By.LINK_TEXT, "Trace in Jaeger").get_attribute("href")
        assert link == f"{JAEGER}/trace/{trace_id(big['metadata']['uid'])}"

        api.create(o.node("n3", 4))
        shows("#binds", "^1$")
        shows("#pods", "No pod matches")

        def heights(line):
            script = """return [...document.querySelectorAll(arguments[0])]
                .flatMap((line) => [...line.points].map((point) => point.y))"""
            return set(page.execute_script(script, line))

        wait_until(lambda: len(heights(".line.unschedulable")) > 1, "the queue's plot to fall")
        wait_until(lambda: len(heights(".line.rate")) > 1, "the bind rate's plot to move")

        loaded = page.execute_script(
            "return performance.getEntriesByType('resource').map(e => e.name)"
        )
        assert all(url.startswith(standby.ui_url) for url in loaded)
        assert len(loaded) > 4

        page.execute_script(
            ADD_TO_STATUS, {"stall": {"cause": MARKUP, "seconds": 180}, "warnings": ["w"]}
        )
        shows("#alerts", f"^Scheduling has stalled for 3 min: {re.escape(MARKUP)}\\s+w$")

        sandbox.redis_servers.master.kill()
        shows("#problem", "Redis is unreachable, so only the leader is listed")
        shows("#headline", "leads without Redis")
        sandbox.restart_redis()


def test_a_workloads_pods_share_a_row(module_sandbox, standby):
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "db", "uid": "u"}
    metadata = {"ownerReferences": [owner | {"controller": True}]}
    gates = [{"name": "example.com/quota"}]
    pods = [edit(o.pod(f"db-{i}", schedulingGates=gates), metadata=metadata) for i in range(120)]
    module_sandbox.api.create_many(pods)

    def listed():
        found = get(standby, "/api/pending?search=statefulset/db").json()
        return found if found["matching"] == 120 else None

    found = wait_until(listed, "the standby to see the pods")
    [cause] = found["causes"]
    [row] = cause["workloads"]
    assert (cause["state"], row["workload"], row["count"]) == ("Gated", "statefulset/db", 120)
    assert len(found["pods"]) == 100


def test_a_standby_tells_of_a_dead_provisioner_and_of_the_room_held(module_sandbox, standby):
    api, gpu = module_sandbox.api, {"example.com/gpu": 1}

    def says(name, fact):
        def text():
            answer = get(standby, f"/api/explain?pod=default/{name}").data.decode()
            return answer if fact in answer else None

        assert "fits now" not in wait_until(text, f"the page to say: {fact}")

    gpu_node = o.node("gpu-0", "50m", resources=gpu)
    api.create_many([gpu_node, storage.storage_class(), storage.claim("data")])
    api.create(o.pod("trainer", None, resources=gpu, volumes=storage.mounts("data")))
    says("trainer", "has chosen gpu-0")
    says("trainer", storage.DRIVER)
    api.create(o.pod("notebook", None, resources=gpu))
    says("notebook", "holds room on gpu-0 for default/trainer")


def get(standby, path="/", method="GET", **headers):
    return urllib3.request(method, standby.ui_url + path, headers=headers, retries=False)


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8080", 200),
        ("127.0.0.1", 200),
        ("[::1]:8080", 200),
        ("example.invalid", 403),
        ("localhost.example.invalid:8080", 403),
    ],
)
def test_on_loopback_it_answers_only_to_loopback_names(standby, host, status):
    for path in ("/", "/api/pending"):
        assert get(standby, path, Host=host).status == status


def test_it_is_read_only_and_self_contained(standby):
    assert get(standby, "/api/pending", "POST").status == 405
    assert get(standby, "/api/explain?pod=default/absent").status == 404
    assert get(standby).headers["Content-Security-Policy"].startswith("default-src 'none'")


def test_viewers_past_the_limit_are_turned_away():
    async def crowd():
        budget = Budget(share=0.5, max_waiting=3)
        jobs = (budget.run(lambda n=n: n) for n in range(5))
        return *await asyncio.gather(*jobs, return_exceptions=True), await budget.run(lambda: 9)

    results = asyncio.run(crowd())
    assert [Busy if isinstance(r, Busy) else r for r in results] == [0, 1, 2, Busy, Busy, 9]


def test_a_long_job_gives_the_event_loop_turns():
    order = []

    def job():
        for _ in range(2):
            order.append("job")
            yield

    async def other():
        for _ in range(4):
            order.append("other")
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(Budget(share=0.5, max_waiting=1).run_in_steps(job()), other())

    asyncio.run(both())
    assert "job other job" in " ".join(order)

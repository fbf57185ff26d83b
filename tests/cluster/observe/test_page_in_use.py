"""The status page on a phone, under a keyboard, and when it knows too little."""

import pytest
import urllib3
from selenium.webdriver.common.by import By

from cluster.lab.chaos.proxy import Network
from cluster.lab.sandbox import objects as o
from cluster.lab.sandbox.waiting import wait_until
from tests.e2e.route import Route
from tests.support.browser import browser, shows, text

PHONE = (390, 700)
LONG = "a-namespace-with-rather-a-long-name"
IS_IN_VIEW = """
    const box = document.querySelector(arguments[0]).getBoundingClientRect();
    const middle = document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2);
    return document.querySelector(arguments[0]).contains(middle);
"""


def of_deployment(name, number, namespace=LONG):
    pod = o.pod(
        f"{name}-7d9-{number}", 99, namespace=namespace, labels={"pod-template-hash": "7d9"}
    )
    return o.owned(pod, "ReplicaSet", f"{name}-7d9", "apps/v1")


@pytest.fixture(scope="module")
def replica(module_sandbox):
    api = module_sandbox.api
    api.create_many([o.namespace(LONG), o.namespace("deploy"), o.node("n1")])
    api.create_many(
        [
            *(of_deployment(f"recommendations-{name}", i) for name in "abcdefgh" for i in (1, 2)),
            of_deployment("cart", 1, "default"),
            o.pod("lone", 99, namespace="deploy"),
            o.pod("foreign", scheduler="volcano"),
            o.pod("running", nodeName="n1"),
        ]
    )
    leader = module_sandbox.start_berth()
    wait_until(lambda: module_sandbox.status()["queues"]["unschedulable"] == 18, "all to be tried")
    return leader


@pytest.fixture(scope="module")
def phone():
    with browser(PHONE) as page:
        yield page


def visit(page, url):
    page.get("about:blank")
    page.get(url)


def get(replica, path, **query):
    return urllib3.request("GET", f"{replica.ui_url}/api/{path}", fields=query, retries=False)


@pytest.mark.parametrize(
    ("search", "matching"),
    [
        ("deploy/cart", 1),
        ("Deploy cart", 1),
        ("default/deployments.apps/cart", 1),
        ("rs/cart-7d9", 1),
        ("deploy/lone", 1),
        ("deploy/po/lone", 1),
        ("sts/cart", 0),
    ],
)
def test_the_filter_takes_kubectls_spellings(replica, search, matching):
    assert get(replica, "pending", search=search).json()["matching"] == matching


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("foreign", "waits for the scheduler volcano, not for berth"),
        ("running", "is bound to n1"),
        ("never", "No pod of this name is pending or running"),
    ],
)
def test_it_says_why_a_pod_is_not_in_its_list(replica, name, said):
    assert said in get(replica, "explain", pod=f"default/{name}").data.decode()


def test_a_shared_address_brings_its_pod_into_view_on_a_phone(replica, phone):
    visit(phone, f"{replica.ui_url}#pod={LONG}/recommendations-h-7d9-2")  # not its row's oldest
    for selector in ('#pods [aria-pressed="true"]', "#explanation h3"):
        shows(phone, "#pending", "Its place in line")
        wait_until(lambda s=selector: phone.execute_script(IS_IN_VIEW, s), f"{selector} in view")
    assert "recommendations-h" in text(phone, '#pods [aria-pressed="true"]')
    too_wide = """return [document.documentElement, ...document.querySelectorAll(".name, .wide")]
        .filter((each) => each.scrollWidth > each.clientWidth).length"""
    assert phone.execute_script("return innerWidth") == PHONE[0]
    assert phone.execute_script(too_wide) == 0


def test_focus_stays_with_its_row_when_that_changes_and_moves(module_sandbox, replica, phone):
    visit(phone, replica.ui_url)
    shows(phone, "#pods", "recommendations-h")
    row = phone.find_element(By.CSS_SELECTOR, '#pods [data-key$="recommendations-h"]')
    phone.execute_script("arguments[0].focus()", row)
    module_sandbox.api.create(of_deployment("recommendations-h", 3))
    shows(phone, "#pods button", r"recommendations-h\s+3 pods")
    assert "recommendations-h" in phone.switch_to.active_element.text
    assert phone.switch_to.active_element.tag_name == "button"


def test_a_replica_that_is_still_listing_says_so(module_sandbox, replica, phone):
    with Network() as network:
        route = Route(network, module_sandbox)
        route.node_reads.close()
        kubeconfig = module_sandbox.write_kubeconfig("slow", server=route.url)
        slow = module_sandbox.start_replica("slow", kubeconfig=kubeconfig)
        wait_until(lambda: get(slow, "status"), "its page", ignore=(urllib3.exceptions.HTTPError,))
        visit(phone, slow.ui_url)
        shows(phone, "#pods", "still listing")
        route.node_reads.open()
        shows(phone, "#pods", "deployment/cart")

        phone.execute_script("scrollTo(0, document.body.scrollHeight)")
        slow.kill()
        shows(phone, "#outdated", "out of date")
        assert phone.execute_script("return scrollY") > 100
        assert phone.execute_script(IS_IN_VIEW, "#outdated")

"""The alerts and the dashboard. That their metrics exist is checked in test_installed.py."""

import json
import re
from pathlib import Path

import yaml

from tests.deploy.chart import NAMESPACE, named, of_kind, render, run
from tests.deploy.monitoring import ALERTS, promtool, queries, selectors

CASES = Path(__file__).with_name("alerts.yaml")
MONITORING = {"monitoring": {"serviceMonitor": True, "alerts": True, "dashboard": True}}


def test_each_alert_fires():
    assert "SUCCESS" in run(promtool(), "test", "rules", CASES)
    tests = yaml.safe_load(CASES.read_text())["tests"]
    checks = [check for test in tests for check in test["alert_rule_test"]]
    fired = {check["alertname"] for check in checks if check.get("exp_alerts")}
    assert fired == {rule["alert"] for rule in ALERTS}


def test_rendered_queries_parse_and_read_only_what_the_release_has_scraped(tmp_path):
    rendered = render(MONITORING, release="second")
    (rule,) = of_kind(rendered, "PrometheusRule")
    (dashboard,) = named(rendered, "ConfigMap", "second-berth-monitoring")["data"].values()
    found = queries(rule["spec"]["groups"][0]["rules"], json.loads(dashboard))
    assert len(found) == len(queries())
    assert f'namespace="{NAMESPACE}",created_by_name="second-berth-redis"' in "".join(found)

    records = [
        {"record": f"query{index}", "expr": re.sub(r"\$__\w+", "1m", query)}
        for index, query in enumerate(found)
    ]
    rules = tmp_path / "rules.yaml"
    rules.write_text(
        yaml.safe_dump({"groups": [*rule["spec"]["groups"], {"name": "all", "rules": records}]})
    )
    run(promtool(), "check", "rules", rules)

    # The Prometheus Operator names each job after its Service.
    (monitor,) = of_kind(rendered, "ServiceMonitor")
    (components,) = monitor["spec"]["selector"]["matchExpressions"]
    scraped = {
        (NAMESPACE, service["metadata"]["name"])
        for service in of_kind(rendered, "Service")
        if service["metadata"]["labels"][components["key"]] in components["values"]
        and service["spec"]["ports"][0]["name"] == monitor["spec"]["endpoints"][0]["port"]
    }
    read = [labels for query in found for _, labels in selectors(query)]
    assert {(labels["namespace"], labels["job"]) for labels in read} == scraped


def test_running_without_workers_raises_no_fallback_alert():
    (rule,) = of_kind(render(MONITORING | {"worker": {"replicas": 0}}), "PrometheusRule")
    kept = {alert["alert"] for alert in rule["spec"]["groups"][0]["rules"]}
    assert {alert["alert"] for alert in ALERTS} - kept == {"BerthWorkerFallback"}


def test_a_queues_hours_add_up_over_a_failover_and_a_restart(tmp_path):
    """Six GPUs for two hours. One replica leads for the first, and comes back as a standby."""
    (query,) = (query for query in queries() if "resource_seconds" in query)
    name = 'berth_queue_resource_seconds_total{job="berth",queue="a",resource="gpu",pod="%s"}'
    counts = {"first": "0+360x60 _ _ 0x57", "second": "0x59 0+360x60", "third": "0x120"}
    check = {
        "expr": f"round({query})".replace("$resource", "gpu").replace("$__range", "2h"),
        "eval_time": "2h",
        "exp_samples": [{"labels": '{queue="a"}', "value": 12}],
    }
    series = [{"series": name % pod, "values": values} for pod, values in counts.items()]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))
    assert "SUCCESS" in run(promtool(), "test", "rules", tmp_path / "case.yaml")

"""Wrong flags, wrong credentials, absent servers and rubbish in Redis."""

import json
import sys

import msgspec
import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.sandbox import Sandbox, objects
from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.processes import HOST, free_port
from cluster.lab.sandbox.waiting import wait_until
from tests.cluster.kube.proxy import Proxy
from workers.process import tasks
from workers.redis.keys import Keys

KEYS = Keys("berth")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kubeconfig=/no/such/file"], "kubeconfig /no/such/file does not exist"),
        (["--redis=cache:6379"], "must start with redis://"),
        (["--lock-ttl=0.1"], "--lock-ttl must be"),
        (["--lock-ttl=nan"], "--lock-ttl must be"),
        (["--max-intents=0"], "--max-intents must be"),
        (["--scheduler-name=../x"], "--scheduler-name must be"),
        (["--config=/no/such.yaml"], "/no/such.yaml"),
        (["--listen=nowhere"], "--listen must be HOST:PORT"),
        (["--tie-break=best"], "best"),
    ],
)
def test_a_bad_flag_exits_2_and_names_the_cause(tmp_path, flags, cause):
    kubeconfig = Credentials(tmp_path).write_kubeconfig(tmp_path / "k", "https://127.0.0.1:1")
    good = ["--redis=redis://127.0.0.1:1", f"--kubeconfig={kubeconfig}"]
    result = CliRunner().invoke(app, ["run", *good, *flags])
    assert (result.exit_code, type(result.exception)) == (2, SystemExit)
    assert cause in result.stderr


@pytest.mark.parametrize("text", ["", "[]", "token: 's3cret", "current-context: x\ncontexts: []"])
def test_a_broken_kubeconfig_is_named_and_not_quoted(tmp_path, text):
    (tmp_path / "k").write_text(text)
    flags = ["--redis=redis://127.0.0.1:1", f"--kubeconfig={tmp_path / 'k'}"]
    result = CliRunner().invoke(app, ["run", *flags])
    assert result.exit_code == 2
    assert str(tmp_path / "k") in result.stderr and "s3cret" not in result.stderr


def test_absent_servers_get_one_line_each_and_status_falls_back_on_the_lease(sandbox):
    leader = sandbox.start_berth()
    port = free_port()
    url = f"redis://me:s3cret@127.0.0.1:{port}"
    kubeconfig = sandbox.write_kubeconfig("absent", server=f"https://127.0.0.1:{port}")
    replica = sandbox.start_replica("lost", redis_url=url, kubeconfig=kubeconfig)
    worker = sandbox.start_worker("lost-worker", redis_url=url).wait_ready()
    wait_until(
        lambda: replica.metrics().value("rest_client_requests_total", code="<error>") > 100,
        "many retries",
        ignore=(ConnectionError,),
    )
    assert replica.log().count(f"Cannot use the API server at https://127.0.0.1:{port}") == 1
    assert (replica.get("/healthz").status, replica.get("/readyz").status) == (200, 503)
    status = sandbox.berth("status", f"--redis={url}", "--json")
    assert (status.returncode, json.loads(status.stdout)["leader"]) == (0, leader.id)
    for member in (replica, worker):
        assert member.log().count(f"Cannot use Redis at redis://127.0.0.1:{port}") == 1
        member.terminate()
        assert member.wait() == 0
    for output in (replica.log(), worker.log(), status.stdout + status.stderr):
        assert "s3cret" not in output and "Traceback" not in output


def test_a_refused_token_is_read_again(sandbox, api):
    kubeconfig = sandbox.write_kubeconfig("rotating", token="expired")
    replica = sandbox.start_replica("r", kubeconfig=kubeconfig)
    wait_until(lambda: "Unauthorized" in replica.log(), "the refusal")
    sandbox.write_kubeconfig("rotating")
    api.create_many([objects.node("n"), objects.pod("p")])
    assert sandbox.wait_bound("p") == "n"


def test_a_replica_behind_a_socks_proxy_outlasts_a_plugin_that_fails(sandbox, api, tmp_path):
    config = json.loads(sandbox.kubectl("config", "view", "--raw", "-o", "json"))
    version = "client.authentication.k8s.io/v1"
    status = {"token": config["users"][0]["user"]["token"]}
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    plugin = {
        "apiVersion": version,
        "command": sys.executable,
        "args": ["-c", f"open({str(tmp_path / 'online')!r}); print({answer!r})"],
    }
    config["users"][0]["user"] = {"exec": plugin}
    api.create(objects.node("n"))
    with Proxy("socks5", sandbox.control_plane.port, tls=None) as proxy:
        config["clusters"][0]["cluster"]["proxy-url"] = proxy.url
        (tmp_path / "k").write_text(json.dumps(config))
        replica = sandbox.start_replica("r", kubeconfig=tmp_path / "k")
        wait_until(lambda: "not signed in: the credential plugin" in replica.log(), "the cause")
        assert (replica.get("/healthz").status, proxy.tunnels) == (200, 0)
        (tmp_path / "online").touch()
        replica.wait_ready()
        api.create(objects.pod("p"))
        assert sandbox.wait_bound("p") == "n"
        assert proxy.tunnels and "s3cret" not in replica.log()


def celery_message(task, body, content_type="application/x-berth"):
    properties = {"delivery_tag": "t", "delivery_info": {"exchange": "", "routing_key": ""}}
    return json.dumps(
        {
            "body": body,
            "content-type": content_type,
            "content-encoding": "binary",
            "headers": {"task": task, "id": "1"},
            "properties": properties,
        }
    )


def test_malformed_tasks_and_replies_are_dropped_and_counted(sandbox, api):
    api.create(objects.node("n"))
    leader = sandbox.start_berth(workers=1, args=["--worker-timeout=10"])
    worker, redis = sandbox.workers["worker-0"], sandbox.redis_servers.client()
    entry = json.loads(redis.hget(KEYS.workers, "worker-0").partition(b" ")[2])
    rubbish = [
        b"\xff not JSON",
        "[]",
        "{}",
        celery_message("celery.starmap", "x"),
        celery_message(tasks.EVALUATE, "not msgpack"),
        celery_message(tasks.EVALUATE, "N.", "application/x-python-serialize"),
    ]
    redis.lpush(KEYS.tasks(entry["incarnation"]), *rubbish)
    replies = KEYS.replies(redis.get(KEYS.lock).decode())
    redis.rpush(replies, b"\xc1", msgspec.msgpack.encode({"number": "one"}))

    counted = "berth_malformed_messages_total"
    wait_until(lambda: worker.metrics().value(counted) == len(rubbish), "the worker's count")
    wait_until(lambda: leader.metrics().value(counted) == 2, "the leader's count")
    sandbox.wait_workers(1)
    api.create(objects.pod("p"))
    sandbox.wait_bound("p")
    assert leader.metrics().value("berth_shard_evaluations_total", by="worker") > 0


def test_a_worker_reports_a_demoted_redis_in_one_line(redis_sandbox):
    redis = redis_sandbox.redis_servers.client()
    worker = redis_sandbox.start_worker("worker")
    wait_until(lambda: redis.info("clients")["blocked_clients"], "the worker to wait for tasks")
    with Sandbox(kubernetes=False) as other:
        redis.replicaof(HOST, other.redis_servers.master_port())
        wait_until(
            lambda: redis.info("commandstats")["cmdstat_brpop"]["rejected_calls"] > 7, "retries"
        )
        redis.replicaof("NO", "ONE")
    wait_until(lambda: "Reached Redis" in worker.log(), "the worker to notice")
    assert worker.log().count("Cannot use Redis") == 1
    assert "Traceback" not in worker.log()


def test_redis_over_tls_with_an_acl_user_and_a_risky_eviction_policy(sandbox, api, tmp_path):
    Credentials(tmp_path)
    certificate, key, port = tmp_path / "tls.crt", tmp_path / "tls.key", free_port()
    tls = [f"--tls-port {port}", f"--tls-cert-file {certificate}", f"--tls-key-file {key}"]
    settings = [*tls, "--tls-auth-clients no", "--maxmemory-policy volatile-lru"]
    with Sandbox(kubernetes=False, redis_args=" ".join(settings).split()) as secure:
        client = secure.redis_servers.client()
        rules = ("on", ">p@ss/word", "~berth:*", "&berth:*", "+@all", "-@admin")
        client.execute_command("ACL", "SETUSER", "berth", *rules)
        untrusted = f"rediss://berth:p@ss/word@127.0.0.1:{port}"
        trusted = f"{untrusted}?ssl_ca_certs={certificate}"
        doubter = sandbox.start_worker("doubter", redis_url=untrusted)
        sandbox.start_worker("w", redis_url=trusted)
        replica = sandbox.start_replica("r", redis_url=trusted).wait_ready()
        api.create(objects.node("n"))
        numbers = iter(range(1, 1000))

        def worker_helps():
            number = next(numbers)  # the leader asks only about requests that are new to it
            api.create(objects.pod(f"p{number}", cpu=f"{number}m"))
            sandbox.wait_bound(f"p{number}")
            return replica.metrics().value("berth_shard_evaluations_total", by="worker")

        wait_until(worker_helps, "a task through Celery", interval=0.5)
        wait_until(lambda: "certificate verify failed" in doubter.log(), "the refusal")
        assert "maxmemory-policy is volatile-lru" in replica.log()

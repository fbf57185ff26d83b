"""Given the same files and variables, the real API server takes Berth and kubectl for one user."""

import asyncio
import base64
import json
import os
import subprocess
import time

import pytest
import uvloop
import yaml
from kubernetes.client import AuthenticationV1Api

from cluster.kube.blocking import UnreachableError
from cluster.kube.client import ApiClient, ApiError
from cluster.kube.credentials import Credentials, CredentialsError
from cluster.lab.audit import Audit, AuditError
from cluster.lab.chaos.installation.api import Client
from cluster.lab.chaos.proxy import Network
from cluster.lab.sandbox import Sandbox
from cluster.lab.sandbox.credentials import Credentials as Pki
from tests.cluster.kube.following import until
from tests.cluster.kube.proxy import USER_INFO, Proxy

VERSION = "client.authentication.k8s.io/v1"
CERTIFICATE_USER = "berth-sandbox"
WHOAMI = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


@pytest.fixture(scope="module")
def client_pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("client"))


@pytest.fixture(scope="module")
def plane(client_pki):
    flags = [f"--client-ca-file={client_pki.certificate}"]
    with Sandbox(redis=False, apiserver_args=flags) as sandbox:
        sandbox.control_plane.kubectl = sandbox.kubectl_command()[0]
        yield sandbox.control_plane


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("KUBE"):
            monkeypatch.delenv(name)
    monkeypatch.setattr("cluster.kube.session._RENEW_AT_MOST_EVERY", 0.05)


@pytest.fixture
def write(plane, client_pki, tmp_path, monkeypatch):
    """Writes a kubeconfig, with its files beside it, and sets KUBECONFIG."""
    (tmp_path / "ca.crt").write_bytes(plane.credentials.certificate.read_bytes())
    (tmp_path / "me.crt").write_bytes(client_pki.certificate.read_bytes())
    (tmp_path / "me.key").write_bytes(client_pki.key.read_bytes())
    (tmp_path / "token").write_text(f"{plane.credentials.token}\r\n")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))

    def write(user=None, cluster=None, name="config"):
        cluster = {"server": plane.url, "certificate-authority": "ca.crt"} | (cluster or {})
        document = {
            "current-context": name,
            "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
            "clusters": [{"name": name, "cluster": cluster}],
            "users": [{"name": name, "user": {"tokenFile": "token"} if user is None else user}],
        }
        (tmp_path / name).write_text(yaml.safe_dump(document))
        return tmp_path / name

    return write


async def whoami(client):
    return (await client.request("POST", WHOAMI, {}))["status"]["userInfo"]


async def eventually_whoami(client):
    async with asyncio.timeout(60):
        while True:
            try:
                return (await whoami(client))["username"]
            except ApiError:
                await asyncio.sleep(0.02)


def as_berth():
    async def ask():
        async with ApiClient(Credentials(None)) as client:
            written = json.loads(await client.send("POST", WHOAMI, {}))["status"]["userInfo"]
            assert written == await whoami(client)  # the two have connections of their own
            return written

    return uvloop.run(ask())


def as_kubectl(plane):
    command = [plane.kubectl, "auth", "whoami", "-o=json"]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["status"]["userInfo"]


def as_the_lab():
    """`berth chaos` on an installation. `berth audit` has the same session."""
    with Client(None) as api:
        review = AuthenticationV1Api(api).create_self_subject_review({}, _preload_content=False)
        return json.loads(review.data)["status"]["userInfo"]


def all_three(plane):
    user = as_berth()
    assert user == as_kubectl(plane) == as_the_lab()
    return user["username"]


IMPERSONATION = {
    "as": "zoë",
    "as-uid": "7",
    "as-groups": ["one", "two, three"],
    "as-user-extra": {"acme.test/pro%ject": ["a", "b"]},
}
CERTIFICATE = {"client-certificate": "me.crt", "client-key": "me.key"}
NO_PLUGIN = {"exec": {"apiVersion": VERSION, "command": "false", "interactiveMode": "Never"}}


@pytest.mark.parametrize(
    ("user", "cluster", "name"),
    [
        ({"tokenFile": "token", "token": "stale"}, {}, "admin"),
        ({"tokenFile": "token"} | IMPERSONATION, {}, "zoë"),
        (CERTIFICATE, {"certificate-authority-data": "", "extensions": None}, CERTIFICATE_USER),
        (CERTIFICATE | NO_PLUGIN, {}, CERTIFICATE_USER),
        (None, {"certificate-authority": None, "insecure-skip-tls-verify": True}, "admin"),
        (None, {"tls-server-name": "localhost", "disable-compression": True}, "admin"),
    ],
)
def test_fields(plane, write, user, cluster, name):
    write(user, cluster)
    assert all_three(plane) == name


def test_embedded_data(plane, write, tmp_path):
    def data(name):
        return base64.b64encode((tmp_path / name).read_bytes()).decode()

    user = {"client-certificate-data": data("me.crt"), "client-key-data": data("me.key")}
    cluster = {"certificate-authority": None, "certificate-authority-data": data("ca.crt")}
    write(user, cluster)
    assert all_three(plane) == CERTIFICATE_USER


def test_of_several_files_the_first_wins(plane, write, tmp_path, monkeypatch):
    (tmp_path / "empty").touch()
    paths = [tmp_path / "absent", tmp_path / "empty", write(CERTIFICATE, name="a"), write(name="b")]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    assert all_three(plane) == CERTIFICATE_USER


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(plane, write, encoding):
    path = write()
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert all_three(plane) == "admin"


@pytest.mark.parametrize(
    ("user", "cluster", "cause"),
    [
        ({"as-groups": ["a"]}, {}, "need a user in `as`"),
        ({"as": "a\nImpersonate-Group: b"}, {}, "control character"),
        ({"tokenFile": "absent"}, {}, "No such file"),
        ({"token": ["s3cret"]}, {}, "token: Expected `str`"),
        ({"client-certificate": "me.crt", "client-key": "ca.crt"}, {}, "matching, unencrypted"),
        ({}, {"certificate-authority": "token"}, "not a PEM certificate"),
        ({}, {"proxy-url": "ftp://me:s3cret@127.0.0.1"}, "proxy-url must be"),
        ({}, {"insecure-skip-tls-verify": True}, "cannot be combined with a certificate auth"),
        ({}, {"server": "127.0.0.1:1"}, "the server must be"),
    ],
)
def test_a_mistake_is_named(write, user, cluster, cause):
    with pytest.raises(CredentialsError, match=cause) as refused:
        Credentials(write(user, cluster))
    assert "s3cret" not in str(refused.value)


def test_a_misspelt_user_or_an_unknown_provider_is_not_anonymous(write):
    path = write({"auth-provider": {"name": "azure"}})
    with pytest.raises(ApiError, match=r"auth-provider .* gave no token"):
        as_berth()
    path.write_text(path.read_text().replace("user: config", "user: other"))
    with pytest.raises(CredentialsError, match="no user named 'other'"):
        Credentials(path)


def test_an_oidc_provider_gives_its_token(write):
    token = "e30.e30.c2ln"
    path = write({"auth-provider": {"name": "oidc", "config": {"id-token": token}}})
    assert asyncio.run(Credentials(path).identity()).headers == [
        ("Authorization", f"Bearer {token}")
    ]


def test_the_credentials_of_another_server_are_never_taken_up(write):
    credentials = Credentials(write())
    write({"token": "for-the-other"}, {"server": "https://127.0.0.1:1"})
    with pytest.raises(CredentialsError, match="now names another server"):
        asyncio.run(credentials.identity())


def test_the_server_must_have_the_expected_name(write):
    write(cluster={"tls-server-name": "other.test"})
    with pytest.raises(ApiError, match="certificate verify failed"):
        as_berth()


def test_the_audit_is_who_the_kubeconfig_impersonates(write):
    with pytest.raises(AuditError, match="403 Forbidden to /api/v1/pods"):
        Audit(write({"tokenFile": "token", "as": "nobody"})).start()


@pytest.mark.parametrize(
    "user",
    [
        {"tokenFile": "token"},
        {"username": "me", "password": "s3cret"},
        {"auth-provider": {"name": "oidc", "config": {"id-token": "e30.e30.c2ln"}}},
        NO_PLUGIN,
    ],
)
def test_plain_http_carries_impersonation_and_no_credentials(plane, write, user, caplog):
    heard = []

    async def answer(reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        heard.append((b"authorization" in head, b"impersonate-user: zoe" in head))
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}")

    async def ask():
        async with ApiClient(Credentials(None)) as client:
            await client.request("GET", "/version")
            await client.send("GET", "/version")

    with Network() as network:
        write(user | {"as": "zoe"}, {"server": f"http://127.0.0.1:{network.listen(answer)}"})
        subprocess.run([plane.kubectl, "get", "--raw=/version"], check=True, capture_output=True)
        uvloop.run(ask())
    assert heard == [(False, True)] * 3
    assert caplog.text.count("are not sent to its http:// server") == 1


@pytest.mark.parametrize(("user", "status"), [({}, 404), ({"as": "nobody"}, 403)])
def test_running_a_command_in_a_pod_is_signed_in_alike(write, user, status):
    path = "/api/v1/namespaces/default/pods/absent/exec?command=true&stdout=true"
    refusal = pytest.raises(UnreachableError, match=f"answered {status}")
    with Client(write({"tokenFile": "token"} | user)) as api, refusal:
        api.session.messages(path, "v4.channel.k8s.io", 60)


# Proxies


def proxy_to(plane, scheme):
    return Proxy(scheme, plane.port, plane.credentials.server_tls())


def not_loopback(plane):
    """The sandbox, by an address that leads to this machine but is not exempt from proxies."""
    return {"server": f"https://0.0.0.0:{plane.port}", "tls-server-name": "localhost"}


@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_proxy_variables(plane, write, monkeypatch, scheme):
    write(cluster=not_loopback(plane))
    with proxy_to(plane, scheme) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert (all_three(plane), proxy.tunnels) == ("admin", 3)
        monkeypatch.setenv("no_proxy", ".svc, 0.0.0.0/8")
        assert (all_three(plane), proxy.tunnels) == ("admin", 3)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_proxy_url_and_a_proxy_that_refuses(plane, write, monkeypatch, scheme):
    monkeypatch.setenv("NO_PROXY", "*")
    with proxy_to(plane, scheme) as proxy:
        write(cluster={"proxy-url": proxy.url})
        assert (all_three(plane), proxy.tunnels) == ("admin", 3)
        write(cluster={"proxy-url": proxy.url, "tls-server-name": "other.test"})
        with pytest.raises(ApiError, match="certificate verify failed"):
            as_berth()
        write(cluster={"proxy-url": proxy.url.replace(USER_INFO, "me:wrong-s3cret")})
        with pytest.raises(ApiError, match="proxy") as refused:
            as_berth()
        assert "s3cret" not in str(refused.value)
        proxy.hangs_up = True
        with pytest.raises(ApiError):
            as_berth()
    with pytest.raises(ApiError):
        as_berth()


def test_in_a_pod_with_an_injected_proxy_and_a_rotating_token(plane, write, tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setattr("cluster.kube.credentials.SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    (tmp_path / "token").write_text("expired")

    async def rotate():
        async with ApiClient(Credentials(None)) as client:
            with pytest.raises(ApiError, match="Unauthorized"):
                await whoami(client)
            (tmp_path / "token").write_text(plane.credentials.token)
            return await eventually_whoami(client)

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    assert uvloop.run(rotate()) == "admin"

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")  # nothing is sent from here on
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.test")
    assert Credentials(None).host.startswith("https://[fd00::1]:")
    assert asyncio.run(Credentials(None).identity()).route.proxy
    monkeypatch.setenv("NO_PROXY", "fd00::/108")
    assert not asyncio.run(Credentials(None).identity()).route.proxy


# Credential plugins


@pytest.fixture
def plugin(write, tmp_path):
    """Sets what the kubeconfig's plugin does: run some shell, then print a status."""

    def set_to(shell="", **status):
        answer = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": status})
        draft = tmp_path / "draft"
        draft.write_text(f"#!/bin/sh\ncd {tmp_path}\n{shell}\ncat <<'END'\n{answer}\nEND\n")
        draft.chmod(0o700)
        draft.replace(tmp_path / "plugin")

    settings = {"apiVersion": VERSION, "command": "./plugin", "interactiveMode": "IfAvailable"}
    settings |= {"args": ["an argument"], "env": [{"name": "A", "value": "b"}]}
    settings |= {"provideClusterInfo": True, "installHint": "Ask for\nit."}
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    write({"exec": settings}, {"extensions": [extension]})
    return set_to


def test_a_plugin_is_told_what_kubectl_tells_it(plane, plugin, tmp_path):
    note = r"""info=$(printf %s "$KUBERNETES_EXEC_INFO" | tr -d '\n')
    printf '["%s", "%s", %s]\n' "$1" "$A" "$info" >> told"""
    plugin(note, token=plane.credentials.token)
    assert all_three(plane) == "admin"
    by_berth, by_kubectl, by_the_lab = map(json.loads, (tmp_path / "told").read_text().splitlines())
    assert by_berth == by_kubectl == by_the_lab


def test_a_plugin_can_issue_a_certificate_and_is_run_again_before_it_expires(
    plane, plugin, client_pki
):
    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 1))
    plugin(
        clientCertificateData=client_pki.certificate.read_text(),
        clientKeyData=client_pki.key.read_text(),
        expirationTimestamp=soon,
    )

    async def renew():
        async with ApiClient(Credentials(None)) as client, asyncio.timeout(60):
            assert (await whoami(client))["username"] == CERTIFICATE_USER
            plugin(token=plane.credentials.token)
            while (await whoami(client))["username"] != "admin":  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    uvloop.run(renew())


@pytest.mark.parametrize(
    ("shell", "cause"),
    [
        ("echo no network >&2; exit 3", "exited with 3: no network"),
        ("echo s3cret", "did not print an ExecCredential"),
        ("", "gave neither a token nor a certificate"),
        ("sleep 60 & echo $! >> children; wait", "did not finish in 1 s"),
        (None, "cannot be started: No such file or directory. Ask for it"),
    ],
)
def test_nothing_is_sent_while_a_plugin_fails_and_it_is_tried_again(
    plane, plugin, tmp_path, monkeypatch, shell, cause
):
    if "finish" in cause:
        monkeypatch.setattr("cluster.kube.exec_plugin.TIME_LIMIT", 1)
    if shell is not None:
        plugin(shell)
    sent = []

    async def recover():
        async with ApiClient(Credentials(None), observe=lambda *call: sent.append(call)) as client:
            with pytest.raises(ApiError, match=cause) as failure:
                await whoami(client)
            assert failure.value.transient and "s3cret" not in str(failure.value) and not sent
            plugin(token=plane.credentials.token)
            assert await eventually_whoami(client) == "admin"
        if "finish" in cause:
            await until(lambda: not any(map(runs, (tmp_path / "children").read_text().split())))

    uvloop.run(recover())


def runs(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_a_failed_renewal_keeps_the_token_and_a_refused_token_is_replaced(plane, plugin, caplog):
    token = plane.credentials.token
    plugin(token="revoked")

    async def renew():
        async with ApiClient(Credentials(None)) as client:
            with pytest.raises(ApiError, match="Unauthorized"):
                await whoami(client)
            plugin(token=token, expirationTimestamp="2000-01-01T00:00:00Z")
            assert await eventually_whoami(client) == "admin"
            plugin("exit 1")
            await until(lambda: "Keeping the current credentials" in caplog.text)
            assert (await whoami(client))["username"] == "admin"

    uvloop.run(renew())

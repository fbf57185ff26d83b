"""Throwaway keys, certificates and kubeconfig files for a sandbox."""

import base64
import datetime
import ipaddress
import secrets
import ssl
from collections.abc import Sequence
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from cluster.lab.sandbox.processes import HOST
from cluster.lab.sandbox.roles import ACCOUNT, NAMESPACE

_ADMINISTRATOR = "admin,admin,system:masters"
_REPLICA = (
    f"system:serviceaccount:{NAMESPACE}:{ACCOUNT},{ACCOUNT},"
    f'"system:serviceaccounts,system:serviceaccounts:{NAMESPACE}"'
)


class Credentials:
    """A self-signed certificate for loopback, which is its own CA, and two tokens:
    an administrator's, and that of the replicas' service account.

    Files already in the directory are kept, so service-account tokens survive a second run.
    """

    def __init__(self, directory: Path, dns_names: Sequence[str] = ()) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.certificate = directory / "tls.crt"
        self.key = directory / "tls.key"
        self.service_account_key = directory / "service-accounts.key"
        self.token_file = directory / "tokens.csv"
        if not self.token_file.exists():
            self.certificate.write_bytes(_self_signed(_new_key(self.key), dns_names))
            _new_key(self.service_account_key)
            self.token_file.touch()
        self.token = self._token_of(_ADMINISTRATOR)
        self.replica_token = self._token_of(_REPLICA)

    def _token_of(self, user: str) -> str:
        known = self.token_file.read_text()
        for line in known.splitlines():
            if line.endswith(user):
                return line.partition(",")[0]
        token = secrets.token_hex(24)
        self.token_file.write_text(f"{known}{token},{user}\n")
        return token

    def server_tls(self) -> ssl.SSLContext:
        """For whatever stands in the API server's place."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key)
        context.num_tickets = 0  # a client that closes with one unread resets its last request
        return context

    def write_kubeconfig(self, path: Path, server: str, token: str | None = None) -> Path:
        cluster = {"server": server}
        if server.startswith("https:"):
            authority = base64.b64encode(self.certificate.read_bytes()).decode()
            cluster["certificate-authority-data"] = authority
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": "sandbox", "user": {"token": token or self.token}}],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "sandbox"}}],
        }
        path.touch(mode=0o600)
        path.write_text(yaml.safe_dump(config))
        return path


def _new_key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = ec.generate_private_key(ec.SECP256R1())
    path.write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    return key


def _self_signed(key: ec.EllipticCurvePrivateKey, dns_names: Sequence[str]) -> bytes:
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "berth-sandbox")])
    hosts = [
        x509.IPAddress(ipaddress.ip_address(HOST)),
        *map(x509.DNSName, ["localhost", *dns_names]),
    ]
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(hours=1))
        .not_valid_after(now + datetime.timedelta(days=365))
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )

"""Where the API server is and how to sign in, as the `kubernetes` package finds them."""

import os
import ssl
from pathlib import Path

from kubernetes import config
from kubernetes.aio.client import Configuration as TransportConfiguration
from kubernetes.client import Configuration

from workers.outage import describe

_CONNECTION = ("host", "ssl_ca_cert", "cert_file", "key_file", "verify_ssl", "tls_server_name")


class CredentialsError(Exception):
    pass


class Credentials:
    """Every method may block: reading a token can run the kubeconfig's exec plugin."""

    def __init__(self, kubeconfig: Path | None) -> None:
        self._kubeconfig = kubeconfig
        self.reload()

    @property
    def host(self) -> str:
        return str(self._loaded.host).rstrip("/")

    def reload(self) -> None:
        """Read the files again, which picks up rotated certificates and token files."""
        loaded = Configuration()
        path = str(self._kubeconfig or os.environ.get("KUBECONFIG", ""))
        in_cluster = not path and "KUBERNETES_SERVICE_HOST" in os.environ
        path = path or str(Path.home() / ".kube" / "config")
        source = "the pod's service account" if in_cluster else f"kubeconfig {path}"
        if not in_cluster and not any(Path(part).exists() for part in path.split(os.pathsep)):
            raise CredentialsError(f"{source} does not exist")
        try:
            if in_cluster:
                config.load_incluster_config(loaded)
            else:
                config.load_kube_config(path, client_configuration=loaded, persist_config=False)
            _check_certificates(loaded)
        except (config.ConfigException, OSError) as error:
            raise CredentialsError(f"cannot use {source}: {describe(error)}") from None
        except Exception as error:
            # A parser's message quotes the offending line, which may be a token.
            mark = getattr(error, "problem_mark", None)
            where = f" (line {mark.line + 1})" if mark else ""
            raise CredentialsError(f"{source} is not a valid kubeconfig{where}") from None
        self._loaded = loaded

    def authorization(self) -> str:
        """The Authorization header, renewed if it is about to expire; empty with certificates."""
        return str(self._loaded.get_api_key_with_prefix("BearerToken") or "").strip()

    def transport(self) -> TransportConfiguration:
        transport = TransportConfiguration()
        for name in (*_CONNECTION, "proxy"):
            setattr(transport, name, getattr(self._loaded, name))
        # Clusters made before 2019 have CAs that Python 3.13's strict mode refuses; Go takes them.
        transport.disable_strict_ssl_verification = True
        return transport


def _check_certificates(loaded: Configuration) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if loaded.ssl_ca_cert:
        context.load_verify_locations(loaded.ssl_ca_cert)
    if loaded.cert_file:
        context.load_cert_chain(loaded.cert_file, loaded.key_file)

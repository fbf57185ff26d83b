"""The real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback."""

import platform
from collections.abc import Sequence
from pathlib import Path

import yaml

from cluster.lab.sandbox import binaries, devices
from cluster.lab.sandbox.api import Api, ApiError, Object
from cluster.lab.sandbox.credentials import Credentials
from cluster.lab.sandbox.processes import HOST, Process, Supervisor, free_port


class ControlPlane:
    """Starts etcd and the API server; `wait_ready` blocks until they serve."""

    def __init__(
        self,
        supervisor: Supervisor,
        directory: Path,
        version: str,
        has_controllers: bool,
        apiserver_args: Sequence[str] = (),
        device_gates: bool = False,
    ) -> None:
        self._supervisor = supervisor
        self._directory = directory
        self._version = version
        self._gates = []
        if device_gates:
            self._gates = ["--feature-gates=" + ",".join(f"{gate}=true" for gate in devices.GATES)]
            apiserver_args = [f"--runtime-config={devices.TAINT_RULES_API}=true", *apiserver_args]
        self.credentials = Credentials(directory / "pki")
        self.port = free_port()
        self.url = f"https://{HOST}:{self.port}"
        self.kubeconfig = self.credentials.write_kubeconfig(directory / "kubeconfig", self.url)
        self.api = Api.from_kubeconfig(self.kubeconfig)
        self.etcd_url = f"http://{HOST}:{free_port()}"
        self.etcd = self._start_etcd()
        self.apiserver = self._start_apiserver(has_controllers, apiserver_args)

    def _start_etcd(self) -> Process:
        peer = f"http://{HOST}:{free_port()}"
        command = [
            str(binaries.find("etcd")),
            f"--data-dir={self._directory / 'etcd'}",
            f"--listen-client-urls={self.etcd_url}",
            f"--advertise-client-urls={self.etcd_url}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            "--unsafe-no-fsync",  # the data is disposable, and a laptop's disk is slow
            f"--quota-backend-bytes={8 << 30}",
            "--heartbeat-interval=20",  # a lone member elects itself after one timeout
            "--election-timeout=200",
            "--logger=zap",
            "--log-level=error",
        ]
        # etcd 3.4 runs on Arm only when told that it may.
        is_arm = platform.machine() in ("arm64", "aarch64")
        env = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if is_arm else {}
        return self._supervisor.spawn("etcd", command, env)

    def _start_apiserver(self, has_controllers: bool, extra: Sequence[str]) -> Process:
        # These make a new pod, node or claim wait for a controller.
        disabled = ["ServiceAccount", "TaintNodesByCondition"]
        if not has_controllers:
            disabled.append("StorageObjectInUseProtection")
        credentials = self.credentials
        command = [
            str(binaries.find("kube-apiserver", self._version)),
            f"--etcd-servers={self.etcd_url}",
            f"--bind-address={HOST}",
            f"--advertise-address={HOST}",
            f"--secure-port={self.port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--tls-cert-file={credentials.certificate}",
            f"--tls-private-key-file={credentials.key}",
            f"--token-auth-file={credentials.token_file}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={credentials.service_account_key}",
            f"--service-account-signing-key-file={credentials.service_account_key}",
            f"--disable-admission-plugins={','.join(disabled)}",
            "--allow-privileged",
            *self._gates,
            *extra,
        ]
        return self._supervisor.spawn("kube-apiserver", command)

    def wait_ready(self) -> None:
        def serving() -> object:
            self.etcd.check_alive()
            return self.api.request("GET", "/readyz") and self.api.get("Namespace", "default")

        self.apiserver.wait_for(serving, timeout=300, ignore=(OSError, ApiError))

    def start_controller_manager(self, has_kubelets: bool) -> Process:
        # With no kubelets to report, the lifecycle controller would mark every node NotReady.
        controllers = "*" if has_kubelets else "*,-node-lifecycle-controller"
        command = [
            str(binaries.find("kube-controller-manager", self._version)),
            f"--kubeconfig={self.kubeconfig}",
            f"--controllers={controllers}",
            f"--service-account-private-key-file={self.credentials.service_account_key}",
            f"--root-ca-file={self.credentials.certificate}",
            f"--flex-volume-plugin-dir={self._directory / 'flexvolume'}",
            "--node-monitor-grace-period=5m",  # simulated kubelets report seldom, to save CPU
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
            *self._gates,
        ]
        return self._supervisor.spawn("kube-controller-manager", command)

    def start_kube_scheduler(self, name: str, config: Object, args: Sequence[str]) -> Process:
        connection = {"kubeconfig": str(self.kubeconfig), "qps": 5000, "burst": 5000}
        complete = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            **config,
            "clientConnection": connection | config.get("clientConnection", {}),
        }
        path = self._directory / f"{name}.yaml"
        path.write_text(yaml.safe_dump(complete))
        program = binaries.find("kube-scheduler", self._version)
        flags = [f"--config={path}", "--secure-port=0", *self._gates, *args]
        return self._supervisor.spawn(name, [program, *flags])

"""A control plane in the hub, with kubeadm's certificates, users and authorization."""

import subprocess

import yaml

from cluster.lab.sandbox import binaries
from cluster.lab.sandbox.api import Api, ApiError
from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import run
from tests.kubelets import network

_USERS = {
    "admin": ("admin", "system:masters"),
    "controllers": ("system:kube-controller-manager",),
    "scheduler": ("system:kube-scheduler",),
    "proxy": ("system:kube-proxy",),
}


class ControlPlane:
    def __init__(self, directory):
        self.directory = directory
        self.pki = directory / "pki"
        self._processes = {}
        self._config = directory / "kubeadm.yaml"
        start = {
            "kind": "InitConfiguration",
            "localAPIEndpoint": {"advertiseAddress": network.HUB},
            "nodeRegistration": {"name": "hub", "criSocket": "unix:///run/none"},
        }
        cluster = {
            "kind": "ClusterConfiguration",
            "kubernetesVersion": binaries.KUBERNETES,
            "certificatesDir": str(self.pki),
            "encryptionAlgorithm": "ECDSA-P256",
        }
        version = {"apiVersion": "kubeadm.k8s.io/v1beta4"}
        self._config.write_text(yaml.safe_dump_all([version | start, version | cluster]))
        run("kubeadm", "init", "phase", "certs", "all", f"--config={self._config}")
        for name, user in _USERS.items():
            self.write_kubeconfig(self.kubeconfig(name), *user)
        self.api = Api.from_kubeconfig(self.kubeconfig("admin"))

    def kubeconfig(self, name):
        return self.directory / f"{name}.conf"

    def write_kubeconfig(self, path, user, *groups):
        flags = [f"--config={self._config}", f"--client-name={user}"]
        flags += [f"--org={group}" for group in groups]
        path.touch(mode=0o600)
        path.write_text(run("kubeadm", "kubeconfig", "user", *flags))

    def start(self):
        pki, etcd = self.pki, "http://127.0.0.1:2379"
        # In memory, so that the machine's disk has no part in any pause.
        self._start("etcd", f"--data-dir=/run/etcd/{self.directory.name}")
        self._start(
            "kube-apiserver",
            f"--etcd-servers={etcd}",
            f"--advertise-address={network.HUB}",
            f"--service-cluster-ip-range={network.SERVICES}",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            f"--client-ca-file={pki}/ca.crt",
            f"--tls-cert-file={pki}/apiserver.crt",
            f"--tls-private-key-file={pki}/apiserver.key",
            f"--kubelet-client-certificate={pki}/apiserver-kubelet-client.crt",
            f"--kubelet-client-key={pki}/apiserver-kubelet-client.key",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            f"--service-account-key-file={pki}/sa.pub",
            f"--service-account-signing-key-file={pki}/sa.key",
        )
        errors = (ApiError, ConnectionError)
        wait_until(lambda: self.api.request("GET", "/readyz"), "the API server", 300, 0.3, errors)
        role = {"kind": "ClusterRole", "name": "system:kubelet-api-admin"}
        user = {"kind": "User", "name": "kube-apiserver-kubelet-client"}
        binding = {"kind": "ClusterRoleBinding", "metadata": {"name": "to-kubelets"}}
        self.api.create(binding | {"roleRef": role, "subjects": [user]})
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.kubeconfig('controllers')}",
            "--use-service-account-credentials",
            f"--service-account-private-key-file={pki}/sa.key",
            f"--root-ca-file={pki}/ca.crt",
            "--flex-volume-plugin-dir=/run/flex",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def start_kube_scheduler(self):
        flags = [f"--kubeconfig={self.kubeconfig('scheduler')}", "--secure-port=0"]
        # Nothing would restart it, had it lost its Lease on a slow machine.
        flags += ["--leader-elect-lease-duration=90s", "--leader-elect-renew-deadline=80s"]
        self._start("kube-scheduler", *flags)

    def check_running(self):
        for name, process in self._processes.items():
            assert process.poll() is None, (self.directory / f"{name}.log").read_text()[-3000:]

    def stop(self):
        self.api.close()
        for process in self._processes.values():
            process.kill()
            process.wait()

    def _start(self, program, *flags):
        with (self.directory / f"{program}.log").open("a") as log:
            self._processes[program] = subprocess.Popen([program, *flags], stdout=log, stderr=log)

"""One container of a pod, run with what its spec asks for."""

import base64
import re

from kubernetes.utils import parse_quantity

from cluster.lab.sandbox.members import http_get
from tests.containers import stand_ins
from tests.containers.engine import (
    ENGINE,
    HAS_REAL_IMAGES,
    READ_ONLY,
    engine,
    failure,
    inspect,
    logs,
)
from tests.deploy.chart import NAMESPACE

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


def redis_image(name):
    """The last flags of `run`, and the image."""
    return [name] if HAS_REAL_IMAGES else [f"--volume={stand_ins.volume('redis')}", stand_ins.BASE]


class Container:
    def __init__(self, node, pod, spec, links):
        self.spec = spec
        self.pod_name = pod["metadata"]["name"]
        self.address = node.address(self.pod_name)
        self.exit_status = None
        self._node = node
        self._pod = pod
        self._uid = pod["metadata"]["uid"][:8]
        self._env = {"KUBERNETES_SERVICE_HOST": "kube-apiserver", "KUBERNETES_SERVICE_PORT": "6443"}
        if pod["spec"]["enableServiceLinks"]:
            self._env |= links
        for variable in spec["env"]:
            self._env[variable["name"]] = self._value(variable)
        flags = [
            f"--network=container:{node.stack.project}-{self.pod_name}",
            f"--memory={parse_quantity(spec['resources']['limits']['memory'])}",
            *(f"--env={name}={value}" for name, value in self._env.items()),
            *self._security_flags(),
            *map(self._mount_flag, spec["volumeMounts"]),
        ]
        if "workingDir" in spec:
            flags.append(f"--workdir={spec['workingDir']}")
        words = [self._expand(word) for word in spec.get("command", []) + spec.get("args", [])]
        if "command" in spec:
            flags.append(f"--entrypoint={words.pop(0)}")
        image = redis_image(spec["image"]) if spec["image"].startswith("redis:") else [node.image]
        self.id = node.run(f"{self.pod_name}-{spec['name']}-{self._uid}", *flags, *image, *words)

    def exec(self, *command):
        return engine("exec", self.id, *command)

    def passes(self, handler):
        """Whether a probe or a lifecycle hook succeeds."""
        if "exec" in handler:
            return not failure(ENGINE, "exec", self.id, *handler["exec"]["command"])
        ports = {port["name"]: port["containerPort"] for port in self.spec["ports"]}
        request = handler["httpGet"]
        try:
            answer = http_get(f"http://{self.address}:{ports[request['port']]}{request['path']}")
        except ConnectionError:
            return False
        return answer.status == 200

    def passes_probes(self):
        assert inspect(self.id)["State"]["Running"], f"{self.id} ended:\n{logs(self.id)}"
        return all(self.passes(self.spec[probe]) for probe in PROBES if probe in self.spec)

    def stop(self):
        """Its preStop hook, then SIGTERM."""
        if hook := self.spec.get("lifecycle", {}).get("preStop"):
            assert self.passes(hook)
        engine("stop", "-t", str(self._pod["spec"]["terminationGracePeriodSeconds"]), self.id)
        self.exit_status = inspect(self.id)["State"]["ExitCode"]

    def _value(self, variable):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                return {"metadata.name": self.pod_name, "status.podIP": self.address}[path]
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self._secret(name)[key]
        return self._expand(variable["value"])

    def _secret(self, name):
        data = self._node.api.get("Secret", name, NAMESPACE)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _expand(self, text):
        return re.sub(r"\$\((\w+)\)", lambda reference: self._env[reference[1]], text)

    def _security_flags(self):
        context = self._pod["spec"]["securityContext"] | self.spec["securityContext"]
        flags = [f"--user={context['runAsUser']}:{context['runAsGroup']}"]
        flags += [f"--cap-drop={name}" for name in context["capabilities"]["drop"]]
        if not context["allowPrivilegeEscalation"]:
            flags.append("--security-opt=no-new-privileges")
        if context["readOnlyRootFilesystem"]:
            flags += READ_ONLY
        return flags

    def _mount_flag(self, mount):
        (volume,) = [v for v in self._pod["spec"]["volumes"] if v["name"] == mount["name"]]
        directory = self._node.directory / self._uid / volume["name"]
        if not directory.exists():
            directory.mkdir(parents=True)
            directory.chmod(0o777)
            for name, text in self._files(volume).items():
                (directory / name).write_text(text)
                (directory / name).chmod(0o644)
        is_writable = "emptyDir" in volume and not mount.get("readOnly")
        return f"--volume={directory}:{mount['mountPath']}:{'rw' if is_writable else 'ro'}"

    def _files(self, source):
        api = self._node.api
        match source:
            case {"emptyDir": _}:
                return {}
            case {"configMap": {"name": name}}:
                return api.get("ConfigMap", name, NAMESPACE)["data"]
            case {"secret": {"secretName": name, "items": items}}:
                return {item["path"]: self._secret(name)[item["key"]] for item in items}
            case {"secret": {"secretName": name}}:
                return self._secret(name)
            case {"projected": {"sources": parts}}:
                return {name: text for part in parts for name, text in self._files(part).items()}
            case {"downwardAPI": {"items": [{"path": "namespace"}]}}:
                return {"namespace": NAMESPACE}
            case {"serviceAccountToken": {"path": name}}:
                account = self._pod["spec"]["serviceAccountName"]
                request = {
                    "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": self.pod_name}
                }
                path = api.path("ServiceAccount", account, NAMESPACE, "token")
                return {name: api.request("POST", path, {"spec": request})["status"]["token"]}
        raise NotImplementedError(f"a volume like {source}")

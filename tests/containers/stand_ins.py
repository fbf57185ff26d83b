"""What takes the place of a registry's images: Debian's Python, and conda-forge's servers."""

import hashlib
import shutil
import sys
import tomllib

from cluster.lab.sandbox import binaries
from tests.containers.engine import engine
from tests.containers.podman import ULIMITS
from tests.deploy.chart import ROOT, run

BASE = "localhost/stand-in"
CACHE = binaries.cache_directory() / "containers"
ROOT_FILES = CACHE / "bookworm.tar"
WHEELS = CACHE / "wheels"
# The service of compose.yaml: its program.
PROGRAMS = {
    "etcd": "etcd",
    "kube-apiserver": "kube-apiserver",
    "kube-controller-manager": "kube-controller-manager",
    "redis": "redis-server",
    "jaeger": "jaeger-all-in-one",
}


def download():
    """Fetches everything beforehand, because the tests have no way out of their network."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for program in [*PROGRAMS.values(), "docker-compose"]:
        binaries.find(program)
    if not ROOT_FILES.exists():
        print("Making a Debian base image.", flush=True)
        partial = CACHE / "partial.tar"
        packages = "--include=python3,python3-venv,python3-pip,python-is-python3"
        run("mmdebstrap", "--variant=apt", "--skip=chroot/mount", packages, "bookworm", partial)
        partial.rename(ROOT_FILES)
    _download_wheels()


def _download_wheels():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = project["project"]["dependencies"] + project["build-system"]["requires"]
    wanted.append("async-timeout")  # redis-py needs it before Python 3.11.3, and Debian has 3.11.2
    constraints = ROOT / "constraints.txt"
    complete = WHEELS / hashlib.sha256(f"{wanted}{constraints.read_text()}".encode()).hexdigest()
    if not complete.exists():
        print("Downloading the image's wheels.", flush=True)
        shutil.rmtree(WHEELS, ignore_errors=True)
        flags = ["--only-binary=:all:", "--python-version=3.11", f"--constraint={constraints}"]
        run(sys.executable, "-m", "pip", "download", f"--dest={WHEELS}", *flags, *wanted)
        complete.touch()


def import_base():
    """Returns the flags that build deploy/Dockerfile on it, with no network."""
    path = "/usr/local/bin:/usr/bin:/bin"
    variables = [f"PATH={path}", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/mnt"]
    engine("import", *(f"--change=ENV {variable}" for variable in variables), ROOT_FILES, BASE)
    limits = [f"--ulimit={limit}" for limit in ULIMITS]
    offline = ["--pull-never", "--network=none", f"--volume={WHEELS}:/mnt:ro"]
    return [f"--build-arg=BASE={BASE}", "--layers=false", *offline, *limits]


def volume(service):
    """The mount that gives the base image a service's program."""
    return f"{binaries.find(PROGRAMS[service]).parents[1]}:/usr/local:ro"


def override(services):
    """Changes to compose.yaml's services."""
    changes = {name: {"image": BASE, "volumes": [volume(name)]} for name in PROGRAMS}
    # conda-forge's Jaeger is version 1, which takes Zipkin's format but not OTLP.
    status = "import urllib.request as r; r.urlopen('http://127.0.0.1:16686')"
    changes["jaeger"] |= {
        "entrypoint": ["jaeger-all-in-one", "--collector.zipkin.host-port=:9411"],
        "environment": {"JAEGER_DISABLED": "true"},
        "healthcheck": {"test": f'python -c "{status}"'},
    }
    zipkin = {
        "OTEL_TRACES_EXPORTER": "zipkin",
        "OTEL_EXPORTER_ZIPKIN_ENDPOINT": "http://jaeger:9411/api/v2/spans",
    }
    for name, service in services.items():
        if "OTEL_EXPORTER_OTLP_ENDPOINT" in service.get("environment", {}):
            changes[name] = {"environment": zipkin}
    return changes

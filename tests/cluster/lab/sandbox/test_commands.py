"""`berth up`, `berth demo` and `berth replay`, as a user runs them."""

import re
import shlex
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from cluster.cli import app
from cluster.lab.chaos.replay import replay
from cluster.lab.sandbox import openb
from cluster.lab.sandbox.members import BERTH, http_get
from cluster.lab.sandbox.processes import Supervisor
from cluster.lab.sandbox.waiting import wait_until

SHORT_NODE = "{kind: Node, metadata: {name: NAME}, status: {capacity: {cpu: 4, nvidia.com/gpu: 8}}}"


@pytest.fixture
def berth(tmp_path):
    supervisor = Supervisor(tmp_path)
    yield lambda *args, env=None: supervisor.spawn("berth", [*BERTH, *args], env)
    supervisor.close()


def test_up_prints_a_working_kubectl_line_and_ctrl_c_leaves_nothing(berth, tmp_path):
    users_own = tmp_path / "kubeconfig"
    users_own.write_text("not to be read")
    fleet = tmp_path / "nodes.yaml"
    fleet.write_text("\n---\n".join(SHORT_NODE.replace("NAME", name) for name in "abc"))
    flags = (f"--nodes={fleet}", "--replicas=1", "--workers=0")
    up = berth("up", *flags, env={"KUBECONFIG": str(users_own)})
    up.wait_for(lambda: "Ctrl-C" in up.log(), timeout=240)
    printed = dict(re.findall(r"^  (\S+) +(.*)$", up.log(), re.MULTILINE))

    nodes = subprocess.check_output(shlex.split(printed["kubectl"]), text=True)
    assert nodes.count(" Ready ") == 3
    assert http_get(printed["Jaeger"]).status == 200

    children = psutil.Process(up.pid).children(recursive=True)
    pids = dict(re.findall(r"(\S+) pid (\d+)", printed["Servers"]))
    assert all(any(part in name for name in pids) for part in ("redis", "apiserver", "etcd"))
    assert set(map(int, pids.values())) <= {child.pid for child in children}
    psutil.Process(up.pid).send_signal(signal.SIGINT)
    assert up.wait() == 0, up.log()
    wait_until(lambda: not any(child.is_running() for child in children), "every child to end")
    assert not Path(printed["Kubeconfig"]).exists()
    assert users_own.read_text() == "not to be read"


@pytest.mark.parametrize(
    ("nodes", "text", "message"),
    [
        ("5001", "", "0 to 5,000 nodes"),
        ("missing.yaml", "", "missing.yaml: No such file"),
        ("-", "kind: ConfigMap", "holds no Node"),
        ("-", SHORT_NODE.replace("NAME", "a").replace("4", "four"), "status.capacity.cpu"),
    ],
)
def test_up_refuses_bad_nodes_before_it_starts_anything(nodes, text, message):
    result = CliRunner().invoke(app, ["up", "--nodes", nodes], text)
    assert result.exit_code == 2 and message in result.stderr and "Starting" not in result.stderr


def test_the_demo_survives_its_kill_and_exits(berth):
    demo = berth("demo", "--pods=90")
    assert demo.wait(280) == 0, demo.log()
    for expected in ("zone-a 30, zone-b 30, zone-c 30", "1 marked fault", "No violations", "cpu"):
        assert expected in demo.log()


def test_a_replay_with_too_few_gpus_is_clean_across_a_kill(sandbox, tmp_path):
    nodes, pods = tmp_path / "nodes.csv", tmp_path / "pods.csv"
    nodes.write_text(
        "sn,cpu_milli,memory_mib,gpu,model\n"
        + "".join(f"n{i},64000,65536,4,{'T4' if i % 2 else 'V100'}\n" for i in range(10))
    )
    pods.write_text(
        "name,cpu_milli,memory_mib,num_gpu,gpu_spec\n"
        + "".join(f"p{i},100,64,{i % 2},{'T4' if i % 2 else ''}\n" for i in range(200))
    )
    outcome = replay(sandbox, openb.read_nodes(nodes), openb.read_pods(pods), True, lambda *_: None)
    assert outcome.audit.ok, outcome.audit.summary()
    # 100 pods want no GPU; of the 100 that want a T4, 5 nodes x 4 get one.
    assert (outcome.audit.pods.bound, outcome.audit.pods.unschedulable) == (120, 80)
    assert [fault.kind for fault in outcome.audit.faults] == ["kill-leader"]
    assert outcome.shards.by_workers > 0

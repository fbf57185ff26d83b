"""The hub's bridge, and the nodes on it. Each node routes a range of its own to its pods."""

import json
import socket
from pathlib import Path

from cluster.lab.sandbox.waiting import wait_until
from tests.deploy.chart import run

HUB = "10.77.0.1"
PODS = "10.244.0.0/16"
SERVICES = "10.96.0.0/16"
_NUMBERS = range(1, 10)


def address(number):
    return f"10.77.0.1{number}"


def make_bridge():
    """In the hub. Both sysctls are the namespace's own."""
    # The default route leads nowhere, but kubeadm and the API server want one.
    _ip("link set lo up", "link add br0 up type bridge", f"address add {HUB}/24 dev br0")
    _ip("route add default dev br0", *map(_route, _NUMBERS))
    for name in ("bridge/bridge-nf-call-iptables", "ipv4/ip_forward"):
        if (path := Path("/proc/sys/net", name)).exists():
            path.write_text("0")


def plug_in(number, pid):
    """In the hub. A node keeps its MAC address across boots, as a machine does."""
    peer = f"name eth0 address 02:00:00:00:00:0{number} netns {pid}"
    _ip(f"link add node{number} master br0 up type veth peer {peer}")


def unplug(number):
    _ip(f"link delete node{number}")


def set_link(number, state):
    _ip(f"link set node{number} {state}")


def join(number):
    """On the node."""
    wait_until(lambda: "eth0" in dict(socket.if_nameindex()).values(), "the node's link", 180)
    _ip("link set lo up", f"address add {address(number)}/24 dev eth0", "link set eth0 up")
    _ip(f"route add default via {HUB}", *(_route(each) for each in _NUMBERS if each != number))
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def cni_config(number):
    ipam = {"type": "host-local", "dataDir": "/run/ipam", "subnet": f"10.244.{number}.0/24"}
    plugin = {"type": "ptp", "ipam": ipam | {"routes": [{"dst": "0.0.0.0/0"}]}}
    return json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [plugin]})


def _route(number):
    return f"route add 10.244.{number}.0/24 via {address(number)}"


def _ip(*commands):
    run("ip", "-batch", "-", input="\n".join(commands))

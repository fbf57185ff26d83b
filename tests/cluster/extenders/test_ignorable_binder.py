"""An extender that manages every pod, and that Berth can do without."""

import json

from cluster.lab.sandbox.objects import node, pod
from tests.e2e.extender import Extender
from tests.e2e.scene import Scene


def test_berth_binds_when_it_fails_and_its_copies_of_nodes_stay_current(sandbox, tmp_path):
    def labelled(request):
        nodes = request["Nodes"]["items"]
        return {"Nodes": {"items": [n for n in nodes if "gpu" in n["metadata"]["labels"]]}}

    def change_and_fail(request):
        scene.label("Pod", request["PodName"], {"changed": "yes"})
        return 503

    scene = Scene(sandbox)
    with Extender() as extender:
        extender.verbs = {"/filter": labelled, "/bind": change_and_fail}
        entry = {"filterVerb": "filter", "bindVerb": "bind", "ignorable": True}
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "extenders": [entry | {"urlPrefix": extender.url}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        sandbox.api.create_many(node(f"n{i}") for i in range(101))  # enough to be listed
        sandbox.start_berth(args=[f"--config={tmp_path / 'config'}"])
        scene.submit(pod("p"))
        scene.pending("p", "101 node(s) were left out by")
        scene.label("Node", "n42", {"gpu": "yes"})
        assert scene.bound("p") == "n42"
        assert len(extender.asked("/bind")) == 1

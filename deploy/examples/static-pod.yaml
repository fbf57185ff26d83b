# Chart values: Berth replaces kube-scheduler outright, and places its own Redis and workers.
# Then run deploy/static-pod.sh on each control-plane node.
schedulerName: default-scheduler
staticPod:
  enabled: true

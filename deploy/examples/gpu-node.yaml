# For `berth simulate`, which makes copies of it with --add-nodes gpu=COUNT.
apiVersion: v1
kind: Node
metadata: {name: gpu}
status:
  capacity: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8}

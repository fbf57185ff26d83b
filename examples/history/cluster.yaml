# Four nodes of eight GPUs, shared by three teams. jobs.csv is a made-up day and a half of theirs.
kind: Node
metadata: {name: gpu-1}
status: {capacity: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8}}
---
kind: Node
metadata: {name: gpu-2}
status: {capacity: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8}}
---
kind: Node
metadata: {name: gpu-3}
status: {capacity: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8}}
---
kind: Node
metadata: {name: gpu-4}
status: {capacity: {cpu: 96, memory: 768Gi, nvidia.com/gpu: 8}}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: vision}
spec: {deserved: {nvidia.com/gpu: 16}}
---
kind: Namespace
metadata:
  name: vision
  annotations: {scheduling.volcano.sh/queue-name: vision, berth/movable: "true"}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: speech}
spec: {deserved: {nvidia.com/gpu: 8}}
---
kind: Namespace
metadata:
  name: speech
  annotations: {scheduling.volcano.sh/queue-name: speech, berth/movable: "true"}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: ads}
spec: {deserved: {nvidia.com/gpu: 8}}
---
kind: Namespace
metadata:
  name: ads
  annotations: {scheduling.volcano.sh/queue-name: ads, berth/movable: "true"}

# Two departments share 100 GPUs. See docs/queues.md.
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: research
  annotations: {berth/namespaces: "vision, speech"}
spec:
  deserved: {nvidia.com/gpu: 60}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: vision}
spec:
  parent: research
  deserved: {nvidia.com/gpu: 40}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: speech}
spec:
  parent: research
  deserved: {nvidia.com/gpu: 20}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: product
  annotations: {berth/namespaces: ads}
spec:
  deserved: {nvidia.com/gpu: 40}
  guarantee:
    resource: {nvidia.com/gpu: 8}
---
apiVersion: v1
kind: Namespace
metadata:
  name: vision
  annotations: {scheduling.volcano.sh/queue-name: vision}
---
apiVersion: v1
kind: Namespace
metadata:
  name: speech
  annotations: {scheduling.volcano.sh/queue-name: speech}
---
apiVersion: v1
kind: Namespace
metadata:
  name: ads
  annotations: {scheduling.volcano.sh/queue-name: product}

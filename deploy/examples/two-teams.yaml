# Two teams each submit a job of eight 8-GPU pods, and there are twelve 8-GPU nodes. One job starts
# whole, on GPUs that it partly borrows. The other holds nothing while it waits. See docs/gangs.md.
---
apiVersion: v1
kind: Namespace
metadata: {name: team-a}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: ElasticQuota
metadata: {name: gpus, namespace: team-a}
spec:
  min: {nvidia.com/gpu: 48}
  max: {nvidia.com/gpu: 96}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata: {name: train, namespace: team-a}
spec: {minMember: 8}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: team-a}
spec:
  parallelism: 8
  completions: 8
  template:
    metadata:
      labels: {scheduling.x-k8s.io/pod-group: train}
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: train
          image: busybox:1.37
          command: [sleep, "300"]
          resources:
            limits: {nvidia.com/gpu: 8}
---
apiVersion: v1
kind: Namespace
metadata: {name: team-b}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: ElasticQuota
metadata: {name: gpus, namespace: team-b}
spec:
  min: {nvidia.com/gpu: 48}
  max: {nvidia.com/gpu: 96}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata: {name: train, namespace: team-b}
spec: {minMember: 8}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: team-b}
spec:
  parallelism: 8
  completions: 8
  template:
    metadata:
      labels: {scheduling.x-k8s.io/pod-group: train}
    spec:
      schedulerName: berth
      restartPolicy: Never
      containers:
        - name: train
          image: busybox:1.37
          command: [sleep, "300"]
          resources:
            limits: {nvidia.com/gpu: 8}

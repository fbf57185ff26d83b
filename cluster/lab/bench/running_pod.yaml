# A Deployment's pod of ordinary size. Its copies differ in xxxx, yyyyyy, zzzz and 111m.
apiVersion: v1
kind: Pod
metadata:
  name: app-xxxx-7d9c5b6f4-yyyyyy
  labels:
    app.kubernetes.io/name: app-xxxx
    app.kubernetes.io/part-of: shop
    app.kubernetes.io/version: 2.14.1
    pod-template-hash: 7d9c5b6f4
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9090"
    checksum/config: 6f1ed002ab5595859014ebf0951522d96f1ed002ab5595859014ebf0951522d9
  ownerReferences:
    - {apiVersion: apps/v1, kind: ReplicaSet, name: app-xxxx-7d9c5b6f4, uid: owner-of-app-xxxx, controller: true}
spec:
  schedulerName: berth
  nodeName: node-zzzz
  containers:
    - name: main
      image: example.invalid/shop/app-xxxx:2.14.1
      args: [--listen=:8080, --metrics=:9090]
      ports:
        - {name: http, containerPort: 8080}
        - {name: metrics, containerPort: 9090}
      env:
        - {name: SERVICE, value: app-xxxx}
        - {name: LOG_LEVEL, value: info}
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
      resources:
        requests: {cpu: 111m, memory: 512Mi}
        limits: {memory: 1Gi}
      readinessProbe: {httpGet: {path: /ready, port: http}}
      volumeMounts:
        - {name: config, mountPath: /etc/service}
    - name: proxy
      image: example.invalid/mesh/proxy:1.9.0
      resources:
        requests: {cpu: 20m, memory: 64Mi}
  volumes:
    - {name: config, configMap: {name: app-xxxx}}
status:
  phase: Running
  hostIP: 192.0.2.1
  podIP: 192.0.2.2
  startTime: "2025-01-01T00:00:00Z"
  conditions:
    - {type: PodScheduled, status: "True", lastTransitionTime: "2025-01-01T00:00:00Z"}
    - {type: Initialized, status: "True", lastTransitionTime: "2025-01-01T00:00:00Z"}
    - {type: ContainersReady, status: "True", lastTransitionTime: "2025-01-01T00:00:05Z"}
    - {type: Ready, status: "True", lastTransitionTime: "2025-01-01T00:00:05Z"}
  containerStatuses:
    - name: main
      image: example.invalid/shop/app-xxxx:2.14.1
      imageID: example.invalid/shop/app-xxxx@sha256:6f1ed002ab5595859014ebf0951522d9
      containerID: containerd://6f1ed002ab5595859014ebf0951522d96f1ed002ab5595859014ebf095yyyyyy
      ready: true
      restartCount: 0
      state: {running: {startedAt: "2025-01-01T00:00:03Z"}}
    - name: proxy
      image: example.invalid/mesh/proxy:1.9.0
      imageID: example.invalid/mesh/proxy@sha256:014ebf0951522d96f1ed002ab5595859
      containerID: containerd://6f1ed002ab5595859014ebf0951522d96f1ed002ab5595859014ebf095yyyyyy-proxy
      ready: true
      restartCount: 0
      state: {running: {startedAt: "2025-01-01T00:00:03Z"}}

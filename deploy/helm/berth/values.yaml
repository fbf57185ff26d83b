image:
  # Required. No image is published: build deploy/Dockerfile and push it to your registry.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  # sha256:...; takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# The spec.schedulerName that Berth answers to. It also names the lock, the queues and the Lease.
schedulerName: berth
leaseNamespace: kube-system
# Run as default-scheduler even while kube-scheduler renews its Lease. Two schedulers that take
# the same pods can overcommit a node.
force: false
# A KubeSchedulerConfiguration (v1). Its apiVersion and kind may be left out.
config: {}
# Define PodGroup and ElasticQuota (scheduling.x-k8s.io). Leave it off if the cluster has them.
installCRDs: false
# Define Queue and PodGroup (scheduling.volcano.sh). Leave it off if the cluster has Volcano.
installQueueCRDs: false

log:
  format: json
  level: info

# Where the chart's own pods run.
placement:
  # Who places them. Without staticPod, the chart refuses a name that Berth answers to.
  schedulerName: default-scheduler
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  # DoNotSchedule insists on spreading over nodes, and on a node for each Redis member.
  # ScheduleAnyway only prefers it.
  whenUnsatisfiable: DoNotSchedule
  affinity: {}

# Added to every pod of the chart.
podAnnotations: {}
podLabels: {}

# The replicas' service account. Workers have none.
serviceAccount:
  annotations: {}

scheduler:
  replicas: 3
  # /healthz, /readyz and /metrics.
  port: 10261
  # The status page, on the pod's loopback: reach it with kubectl port-forward.
  uiPort: 10262
  lockTTLSeconds: 2
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  # No CPU limit: a throttled leader is late to renew its lock.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}

# Run the replicas as static pods, which need no scheduler, in place of a Deployment. They sign in
# as kube-scheduler does. deploy/static-pod.sh puts one on a control-plane node.
staticPod:
  enabled: false
  # NetworkPolicy peers that match those nodes, such as an ipBlock. With none, any address may
  # reach Redis, and only its password guards it.
  redisFrom: []

worker:
  # With none, the leader evaluates every node itself.
  replicas: 2
  # /healthz and /metrics.
  port: 10263
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}

redis:
  # Your own Redis. With urlSecret set, the chart runs none and ignores the rest of this section.
  external:
    # A Secret whose key "url" is a redis://, rediss://, sentinel:// or sentinels:// URL.
    urlSecret: ""
    # A Secret whose key "ca.crt" is mounted as /etc/berth/redis/ca.crt.
    caSecret: ""
    # A Secret whose key "password" is used in place of the URL's, with no escaping.
    passwordSecret: ""
    # A TLS Secret, mounted as /etc/berth/redis-client/tls.crt and tls.key.
    clientCertificateSecret: ""
  image: redis:8.8.2-alpine
  # A Secret whose key "password" holds only letters, digits and ._~- (it goes into a URL).
  # Left empty, the chart makes one and keeps it across upgrades. Set it if you deploy the
  # output of `helm template`, which cannot see the cluster and would draw a new one each time.
  passwordSecret: ""
  # 3, or 1 for a trial. While Redis is away, the leader goes on without it and the workers.
  members: 3
  maxMemory: 256mb
  # How long the master must be silent before Sentinel replaces it.
  downAfterMilliseconds: 3000
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 640Mi}
  sentinelResources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 64Mi}

tracing:
  # Your own OTLP/HTTP collector, such as http://collector.tracing:4318.
  endpoint: ""
  # Where your browser finds Jaeger, for links from the status page and `berth explain`.
  jaegerURL: ""
  # Where the replicas find it, to tell a pod's story. Default: the bundled one, or jaegerURL.
  jaegerQueryURL: ""
  # One in-memory Jaeger, for trying Berth out.
  jaeger:
    enabled: false
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.20.0
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {memory: 2Gi}

monitoring:
  # These two need the Prometheus Operator's custom resources.
  serviceMonitor: false
  alerts: false
  # A ConfigMap labelled for Grafana's dashboard sidecar.
  dashboard: false
  # Added to all three, for your Prometheus's selectors.
  labels: {}

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may read /metrics.
  metricsFrom:
    - namespaceSelector: {}

# Gives Berth the same share of a busy API server as kube-scheduler.
flowSchema:
  enabled: true

# A disposable cluster with Berth as its scheduler: docker compose up --build --detach
# Its nodes are simulated, so no pod really runs. See docs/install.md.
name: berth

x-berth: &berth
  build: {context: ., dockerfile: deploy/Dockerfile}
  cap_drop: [ALL]

x-member: &member
  <<: *berth
  environment:
    BERTH_REDIS: redis://redis:6379
    BERTH_LISTEN: 0.0.0.0:10261
    BERTH_UI_LISTEN: 0.0.0.0:10262
    BERTH_JAEGER_URL: http://localhost:16686
    BERTH_JAEGER_QUERY_URL: http://jaeger:16686
    BERTH_KUBECONFIG: /account/kubeconfig
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4318

x-probe: &probe
  interval: 5s
  timeout: 5s
  retries: 24

x-replica: &replica
  <<: *member
  volumes: [account:/account:ro]
  depends_on:
    kube-apiserver-ready: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  healthcheck:
    <<: *probe
    # For a shell, because podman splits the words of a list at their spaces.
    test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:10261/readyz')"

x-worker: &worker
  <<: *member
  depends_on:
    redis: {condition: service_healthy}
  healthcheck:
    <<: *probe
    test: python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:10261/healthz')"

services:
  credentials:
    <<: *berth
    user: root
    cap_drop: []
    entrypoint: [python, /host/bootstrap.py, credentials, /pki, /account, /host/kubeconfig]
    volumes: [pki:/pki, account:/account, ./deploy/compose:/host]

  etcd:
    image: registry.k8s.io/etcd:3.6.4-0
    entrypoint:
      - etcd
      - --data-dir=/var/lib/etcd
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://etcd:2379
    volumes: [etcd:/var/lib/etcd]
    healthcheck:
      <<: *probe
      test: [CMD, etcdctl, --endpoints=http://127.0.0.1:2379, endpoint, health]

  kube-apiserver:
    image: registry.k8s.io/kube-apiserver:v1.34.3
    entrypoint:
      - kube-apiserver
      - --etcd-servers=http://etcd:2379
      - --bind-address=0.0.0.0
      - --secure-port=6443
      - --endpoint-reconciler-type=none
      - --service-cluster-ip-range=10.96.0.0/16
      - --tls-cert-file=/pki/tls.crt
      - --tls-private-key-file=/pki/tls.key
      - --token-auth-file=/pki/tokens.csv
      - --authorization-mode=RBAC
      - --service-account-issuer=https://kubernetes.default.svc
      - --service-account-key-file=/pki/service-accounts.key
      - --service-account-signing-key-file=/pki/service-accounts.key
    volumes: [pki:/pki:ro]
    ports: ["127.0.0.1:16443:6443"]
    depends_on:
      credentials: {condition: service_completed_successfully}
      etcd: {condition: service_healthy}

  # The Kubernetes images hold no shell or HTTP client for a health check, so this stands in.
  # It then grants the replicas' account the Helm chart's roles.
  kube-apiserver-ready:
    <<: *berth
    entrypoint: [python, /host/bootstrap.py, grant, /pki/kubeconfig]
    volumes: [pki:/pki:ro, ./deploy/compose/bootstrap.py:/host/bootstrap.py:ro]
    depends_on: [kube-apiserver]

  kube-controller-manager:
    image: registry.k8s.io/kube-controller-manager:v1.34.3
    entrypoint:
      - kube-controller-manager
      - --kubeconfig=/pki/kubeconfig
      - --service-account-private-key-file=/pki/service-accounts.key
      - --root-ca-file=/pki/tls.crt
      # The simulated kubelets report seldom.
      - --node-monitor-grace-period=3m
      - --leader-elect=false
      - --secure-port=0
      - --kube-api-qps=500
      - --kube-api-burst=1000
    volumes: [pki:/pki:ro]
    depends_on:
      kube-apiserver-ready: {condition: service_completed_successfully}

  nodes:
    <<: *berth
    init: true
    entrypoint: [python, -m, cluster.lab.kubelets, --kubeconfig=/pki/kubeconfig, "--nodes=${NODES:-50}"]
    volumes: [pki:/pki:ro]
    depends_on:
      kube-apiserver-ready: {condition: service_completed_successfully}

  redis:
    image: redis:8.8.2-alpine
    command: [redis-server, --bind, 0.0.0.0, --port, "6379", --save, "", --protected-mode, "no"]
    healthcheck:
      <<: *probe
      test: [CMD, redis-cli, -p, "6379", ping]

  jaeger:
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.20.0
    ports: ["127.0.0.1:16686:16686"]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:13133/status"]

  # No restart policy: a replica that you kill stays down until `docker compose start`.
  berth-1:
    <<: *replica
    command: [run, --id=berth-1]
    ports: ["127.0.0.1:10271:10262"]
  berth-2:
    <<: *replica
    command: [run, --id=berth-2]
    ports: ["127.0.0.1:10272:10262"]
  berth-3:
    <<: *replica
    command: [run, --id=berth-3]
    ports: ["127.0.0.1:10273:10262"]

  worker-1:
    <<: *worker
    command: [worker, --id=worker-1]
  worker-2:
    <<: *worker
    command: [worker, --id=worker-2]

volumes:
  account:
  etcd:
  pki:

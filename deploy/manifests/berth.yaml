# Generated from the Helm chart by deploy/render.sh. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: berth-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Source: berth/templates/networkpolicy.yaml
# Egress stays open, because no selector names the API server.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: scheduler
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector: {}
---
# Source: berth/templates/networkpolicy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-worker
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: worker
  ingress:
    - ports: [{port: http}]
      from:
        - namespaceSelector: {}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 6379}, {port: 26379}]
      to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [redis]}
---
# Source: berth/templates/networkpolicy.yaml
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: berth-redis
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: redis
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 6379}, {port: 26379}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [scheduler, worker, redis]}
  egress:
    - ports: [{port: 6379}, {port: 26379}]
      to:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
            matchExpressions:
              - {key: app.kubernetes.io/component, operator: In, values: [redis]}
---
# Source: berth/templates/redis.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-redis
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: redis
---
# Source: berth/templates/scheduler.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: scheduler
---
# Source: berth/templates/worker.yaml
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: berth-worker
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: worker
---
# Source: berth/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
---
# Source: berth/templates/redis.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: berth-redis
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
data:
  redis.sh: |
    #!/bin/sh
    # One member of a Redis set of three, or one, under Sentinel. It keeps nothing on disk, because Berth
    # can rebuild everything from the API server.
    #
    # MEMBERS        "HOST:REDIS_PORT:SENTINEL_PORT ..." in the order of the pods' ordinals
    # POD_NAME       ends in this member's ordinal
    # POD_IP         where to listen
    # REDISCLI_AUTH  the password, which stays out of every process's arguments
    # MAX_MEMORY, DOWN_AFTER_MS, and a writable working directory that lasts no longer than POD_IP
    set -eu
    umask 077
    
    SET=berth
    # How long a restarted master holds back for the sake of its replicas' data.
    PATIENCE_SECONDS=60
    
    host() { echo "$1" | cut -d: -f1; }
    redis_port() { echo "$1" | cut -d: -f2; }
    sentinel_port() { echo "$1" | cut -d: -f3; }
    
    SELF=$(echo "$MEMBERS" | cut -d' ' -f$((${POD_NAME##*-} + 1)))
    PEERS=$(echo "$MEMBERS" | tr ' ' '\n' | grep -vxF "$SELF" || true)
    
    # ask HOST PORT COMMAND...: prints nothing if the server is down or frozen.
    ask() {
      ask_host=$1 ask_port=$2
      shift 2
      timeout 2 redis-cli -h "$ask_host" -p "$ask_port" "$@" 2>/dev/null | tr -d '\r'
    }
    
    # Addresses are "HOST PORT" from here on, as Redis's configuration has them.
    redis_of() { echo "$(host "$1") $(redis_port "$1")"; }
    
    # A Sentinel that missed a failover still names the old master, so the latest epoch wins.
    master_by_sentinels() {
      for member in $MEMBERS; do
        ask "$(host "$member")" "$(sentinel_port "$member")" sentinel master $SET | awk '
          NR % 2 { key = $0; next }
          { field[key] = $0 }
          END { if ("ip" in field) print field["config-epoch"], field["ip"], field["port"] }'
      done | sort -n | tail -n 1 | cut -d' ' -f2-
    }
    
    master_by_servers() {
      for member in $MEMBERS; do
        if [ "$(ask "$(host "$member")" "$(redis_port "$member")" role | head -n 1)" = master ]; then
          redis_of "$member"
          return
        fi
      done
    }
    
    current_master() {
      found=$(master_by_sentinels)
      [ -n "$found" ] || found=$(master_by_servers)
      echo "${found:-$(redis_of "${MEMBERS%% *}")}"
    }
    
    # False while no peer answers: their silence says nothing about their data.
    peers_are_empty() {
      [ -n "$PEERS" ] || return 0
      most=$(for peer in $PEERS; do
        ask "$(host "$peer")" "$(redis_port "$peer")" dbsize
      done | grep -x '[0-9][0-9]*' | sort -n | tail -n 1)
      [ "$most" = 0 ]
    }
    
    check_password() {
      case $REDISCLI_AUTH in '' | *[!A-Za-z0-9._~-]*)
        echo "The Redis password must consist of letters, digits and ._~-" >&2
        exit 2
        ;;
      esac
    }
    
    run_server() {
      # A master that comes back empty before Sentinel notices would have its replicas copy the
      # emptiness. It stays down instead, until one of them is promoted.
      give_up=$(($(date +%s) + PATIENCE_SECONDS))
      while master=$(current_master) && [ "$master" = "$(redis_of "$SELF")" ]; do
        if peers_are_empty || [ "$(date +%s)" -ge $give_up ]; then
          master="no one"
          break
        fi
        echo "Empty, yet named master: waiting for a failover, or for an empty peer"
        sleep 0.5
      done
      cat >redis.conf <<EOF
    bind $POD_IP
    port $(redis_port "$SELF")
    replica-announce-ip $(host "$SELF")
    replicaof $master
    requirepass $REDISCLI_AUTH
    masterauth $REDISCLI_AUTH
    save ""
    repl-diskless-sync-delay 0
    # The working directory is too small for a copy of the data.
    repl-diskless-load swapdb
    maxmemory $MAX_MEMORY
    maxmemory-policy noeviction
    # A master cut off from both replicas stops renewing the lock of a leader cut off with it.
    min-replicas-to-write $([ -n "$PEERS" ] && echo 1 || echo 0)
    min-replicas-max-lag 5
    EOF
      exec redis-server ./redis.conf
    }
    
    # A replaced pod must not count as a fourth Sentinel, which would raise the majority.
    sentinel_id() { echo "$1" | sha1sum | cut -c1-40; }
    
    sentinel_configuration() {
      master=$(current_master)
      cat <<EOF
    bind $POD_IP
    port $(sentinel_port "$SELF")
    requirepass $REDISCLI_AUTH
    sentinel myid $(sentinel_id "$SELF")
    sentinel announce-ip $(host "$SELF")
    sentinel monitor $SET $master 2
    sentinel auth-pass $SET $REDISCLI_AUTH
    sentinel down-after-milliseconds $SET $DOWN_AFTER_MS
    sentinel failover-timeout $SET $((DOWN_AFTER_MS * 3))
    EOF
      # Discovery goes through the master, so it cannot be relied on when the master is down.
      for member in $MEMBERS; do
        [ "$(redis_of "$member")" = "$master" ] ||
          echo "sentinel known-replica $SET $(redis_of "$member")"
      done
      for peer in $PEERS; do
        echo "sentinel known-sentinel $SET $(host "$peer") $(sentinel_port "$peer") $(sentinel_id "$peer")"
      done
    }
    
    run_sentinel() {
      # Sentinel records its votes in this file, so a restarted container keeps it.
      if [ ! -e sentinel.conf ]; then
        sentinel_configuration >sentinel.new
        mv sentinel.new sentinel.conf
      fi
      exec redis-server ./sentinel.conf --sentinel
    }
    
    # Before a planned stop, so that clients need not wait for the master to be found dead. It asks
    # the peers because this pod's Sentinel is stopping too.
    hand_over() {
      [ "$(master_by_sentinels)" = "$(redis_of "$SELF")" ] || return 0
      for peer in $PEERS; do
        [ "$(ask "$(host "$peer")" "$(sentinel_port "$peer")" sentinel failover $SET)" = OK ] || continue
        for _ in $(seq 20); do
          [ "$(master_by_sentinels)" = "$(redis_of "$SELF")" ] || return 0
          sleep 0.5
        done
        return 0
      done
    }
    
    case $1 in
    server) check_password && run_server ;;
    sentinel) check_password && run_sentinel ;;
    hand-over) hand_over ;;
    server-alive) ask "$POD_IP" "$(redis_port "$SELF")" ping | grep -qE '^(PONG|LOADING)' ;;
    # A rollout or a drain moves on only when this member holds the data again.
    server-ready)
      ask "$POD_IP" "$(redis_port "$SELF")" info replication |
        grep -qxE 'role:master|master_link_status:up'
      ;;
    sentinel-alive) ask "$POD_IP" "$(sentinel_port "$SELF")" ping | grep -qx PONG ;;
    *)
      echo "Unknown command: $1" >&2
      exit 2
      ;;
    esac
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "berth-system:berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
rules:
  - apiGroups: [""]
    resources:
      - namespaces
      - nodes
      - persistentvolumeclaims
      - persistentvolumes
      - pods
      - replicationcontrollers
      - services
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [replicasets, statefulsets]
    verbs: [list, watch]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes, csistoragecapacities, storageclasses, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  # Conditions, nominations, and fencing off an earlier leader's binds.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
  # Preemption.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # Extenders are sent whole objects.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get]
  # `berth explain KIND/NAME`, run in a replica's pod.
  - apiGroups: [""]
    resources: [replicationcontrollers]
    verbs: [get]
  - apiGroups: [apps]
    resources: [daemonsets, deployments, replicasets, statefulsets]
    verbs: [get]
  - apiGroups: [batch]
    resources: [cronjobs, jobs]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch]
  # Moves. A Job's pod may move only if the Job does not count that as a failure.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Volumes that wait for their first consumer.
  - apiGroups: [""]
    resources: [persistentvolumeclaims, persistentvolumes]
    verbs: [patch]
  # Devices. A claim is created for a pod whose extended resource a DeviceClass serves.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [create, get, list, patch, update, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding, resourceclaims/status]
    verbs: [patch, update]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [get]
  # Gangs. A group is read again just before its members are bound.
  - apiGroups: [scheduling.k8s.io, scheduling.run.ai, scheduling.volcano.sh, scheduling.x-k8s.io]
    resources: [podgroups]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [podgroups/status]
    verbs: [patch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  # A PodGroup must not get a priority class that a ResourceQuota denies to its pods.
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [topologies]
    verbs: [list, watch]
  # Queues and quotas, and how much of them is used.
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [list, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues/status]
    verbs: [patch]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [elasticquotas]
    verbs: [list, watch]
  - apiGroups: [scheduling.x-k8s.io]
    resources: [elasticquotas/status]
    verbs: [patch]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "berth-system:berth"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "berth-system:berth"}
subjects:
  - kind: ServiceAccount
    name: berth
    namespace: "berth-system"
---
# Source: berth/templates/rbac.yaml
# The Lease is Berth's commit log, and Berth creates it. In the chart, an upgrade or a rollback
# would overwrite it.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "berth-system:berth"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
rules:
  # RBAC cannot limit a create to one name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: ["berth"]
    verbs: [get, update]
---
# Source: berth/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "berth-system:berth"
  namespace: "kube-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "berth-system:berth"}
subjects:
  - kind: ServiceAccount
    name: berth
    namespace: "berth-system"
---
# Source: berth/templates/redis.yaml
# An address that outlives the pod.
apiVersion: v1
kind: Service
metadata:
  name: berth-redis-0
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: berth-redis-0
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
---
# Source: berth/templates/redis.yaml
# An address that outlives the pod.
apiVersion: v1
kind: Service
metadata:
  name: berth-redis-1
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: berth-redis-1
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
---
# Source: berth/templates/redis.yaml
# An address that outlives the pod.
apiVersion: v1
kind: Service
metadata:
  name: berth-redis-2
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
spec:
  publishNotReadyAddresses: true
  selector:
    statefulset.kubernetes.io/pod-name: berth-redis-2
  ports:
    - {name: redis, port: 6379}
    - {name: sentinel, port: 26379}
---
# Source: berth/templates/scheduler.yaml
apiVersion: v1
kind: Service
metadata:
  name: berth
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
spec:
  # Only for finding the pods' metrics, which matter most while a pod is not ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
  ports:
    - {name: http, port: 10261, targetPort: http}
---
# Source: berth/templates/worker.yaml
apiVersion: v1
kind: Service
metadata:
  name: berth-worker
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: worker
spec:
  # Only for finding the pods' metrics, which matter most while a pod is not ready.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: worker
  ports:
    - {name: http, port: 10263, targetPort: http}
---
# Source: berth/templates/scheduler.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
spec:
  replicas: 3
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: scheduler
  template:
    metadata:
      labels:
        app.kubernetes.io/component: scheduler
        app.kubernetes.io/instance: berth
        app.kubernetes.io/name: berth
    spec:
      serviceAccountName: berth
      enableServiceLinks: true
      schedulerName: "default-scheduler"
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      automountServiceAccountToken: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: scheduler
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: scheduler
      volumes:
      containers:
        - name: scheduler
          args:
            - run
            - --ui-listen=127.0.0.1:10262
            - --lock-ttl=2
            - --id=$(POD_NAME)
            - --listen=$(POD_IP):10261
            - --log-format=json
            - --log-level=info
          image: "registry.example.com/berth:0.3.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: TMPDIR, value: /dev/shm}
            # Variables rather than flags, so that `kubectl exec ... berth status` has them too.
            - {name: BERTH_SCHEDULER_NAME, value: "berth"}
            - {name: BERTH_LEASE_NAMESPACE, value: "kube-system"}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: "berth-redis"
                  key: password
            - name: BERTH_REDIS
              value: sentinel://:$(REDIS_PASSWORD)@$(BERTH_REDIS_0_SERVICE_HOST):$(BERTH_REDIS_0_SERVICE_PORT_SENTINEL),$(BERTH_REDIS_1_SERVICE_HOST):$(BERTH_REDIS_1_SERVICE_PORT_SENTINEL),$(BERTH_REDIS_2_SERVICE_HOST):$(BERTH_REDIS_2_SERVICE_PORT_SENTINEL)/berth?sentinel_password=$(REDIS_PASSWORD)
          ports:
            - {name: http, containerPort: 10261}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # Fails when the process is wedged, never because Redis or the API server is away.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            limits:
              memory: 2Gi
            requests:
              cpu: 500m
              memory: 256Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
          # Ready means able to take over, so a standby is ready.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
---
# Source: berth/templates/worker.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: berth-worker
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: worker
spec:
  replicas: 2
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
        app.kubernetes.io/instance: berth
        app.kubernetes.io/name: berth
    spec:
      enableServiceLinks: true
      schedulerName: "default-scheduler"
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: worker
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          nodeTaintsPolicy: Honor
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: worker
      volumes:
      containers:
        - name: worker
          args:
            - worker
            - --id=$(POD_NAME)
            - --listen=$(POD_IP):10263
            - --log-format=json
            - --log-level=info
          image: "registry.example.com/berth:0.3.0"
          imagePullPolicy: IfNotPresent
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: TMPDIR, value: /dev/shm}
            # Variables rather than flags, so that `kubectl exec ... berth status` has them too.
            - {name: BERTH_SCHEDULER_NAME, value: "berth"}
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: "berth-redis"
                  key: password
            - name: BERTH_REDIS
              value: sentinel://:$(REDIS_PASSWORD)@$(BERTH_REDIS_0_SERVICE_HOST):$(BERTH_REDIS_0_SERVICE_PORT_SENTINEL),$(BERTH_REDIS_1_SERVICE_HOST):$(BERTH_REDIS_1_SERVICE_PORT_SENTINEL),$(BERTH_REDIS_2_SERVICE_HOST):$(BERTH_REDIS_2_SERVICE_PORT_SENTINEL)/berth?sentinel_password=$(REDIS_PASSWORD)
          ports:
            - {name: http, containerPort: 10263}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          # Fails when the process is wedged, never because Redis or the API server is away.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 100m
              memory: 128Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
---
# Source: berth/templates/redis.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: berth-redis
  namespace: "berth-system"
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: redis
spec:
  replicas: 3
  serviceName: berth-redis
  podManagementPolicy: Parallel
  minReadySeconds: 15
  selector:
    matchLabels:
      app.kubernetes.io/name: berth
      app.kubernetes.io/instance: "berth"
      app.kubernetes.io/component: redis
  template:
    metadata:
      labels:
        app.kubernetes.io/component: redis
        app.kubernetes.io/instance: berth
        app.kubernetes.io/name: berth
      annotations:
        checksum/script: ac43dd92e4a07ef1e02faef9014532dca6658234b0f566667c89f34901f713c5
    spec:
      enableServiceLinks: true
      # BusyBox's timeout leaves an orphan at every probe. The pause container reaps; Redis does not.
      shareProcessNamespace: true
      schedulerName: "default-scheduler"
      priorityClassName: "system-cluster-critical"
      nodeSelector:
        kubernetes.io/os: linux
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
          - labelSelector:
              matchLabels:
                app.kubernetes.io/component: redis
                app.kubernetes.io/instance: berth
                app.kubernetes.io/name: berth
            topologyKey: kubernetes.io/hostname
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: redis
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: berth
              app.kubernetes.io/instance: "berth"
              app.kubernetes.io/component: redis
      volumes:
        - {name: script, configMap: {name: berth-redis}}
      containers:
        - name: server
          image: "redis:8.8.2-alpine"
          command: [sh, /etc/berth/redis.sh, server]
          # Its configuration files hold the password and the pod's address, and must outlive neither.
          workingDir: /dev/shm
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef:
                  name: "berth-redis"
                  key: password
            - name: MEMBERS
              value: $(BERTH_REDIS_0_SERVICE_HOST):$(BERTH_REDIS_0_SERVICE_PORT_REDIS):$(BERTH_REDIS_0_SERVICE_PORT_SENTINEL) $(BERTH_REDIS_1_SERVICE_HOST):$(BERTH_REDIS_1_SERVICE_PORT_REDIS):$(BERTH_REDIS_1_SERVICE_PORT_SENTINEL) $(BERTH_REDIS_2_SERVICE_HOST):$(BERTH_REDIS_2_SERVICE_PORT_REDIS):$(BERTH_REDIS_2_SERVICE_PORT_SENTINEL)
            - {name: MAX_MEMORY, value: "256mb"}
            - {name: DOWN_AFTER_MS, value: "3000"}
          # Outlasts the minute for which a restarted master may hold back.
          livenessProbe:
            exec: {command: [sh, /etc/berth/redis.sh, server-alive]}
            initialDelaySeconds: 90
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: script, mountPath: /etc/berth, readOnly: true}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec: {command: [sh, /etc/berth/redis.sh, server-ready]}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sh, /etc/berth/redis.sh, hand-over]}
          resources:
            limits:
              memory: 640Mi
            requests:
              cpu: 100m
              memory: 64Mi
        - name: sentinel
          image: "redis:8.8.2-alpine"
          command: [sh, /etc/berth/redis.sh, sentinel]
          # Its configuration files hold the password and the pod's address, and must outlive neither.
          workingDir: /dev/shm
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef:
                  name: "berth-redis"
                  key: password
            - name: MEMBERS
              value: $(BERTH_REDIS_0_SERVICE_HOST):$(BERTH_REDIS_0_SERVICE_PORT_REDIS):$(BERTH_REDIS_0_SERVICE_PORT_SENTINEL) $(BERTH_REDIS_1_SERVICE_HOST):$(BERTH_REDIS_1_SERVICE_PORT_REDIS):$(BERTH_REDIS_1_SERVICE_PORT_SENTINEL) $(BERTH_REDIS_2_SERVICE_HOST):$(BERTH_REDIS_2_SERVICE_PORT_REDIS):$(BERTH_REDIS_2_SERVICE_PORT_SENTINEL)
            - {name: MAX_MEMORY, value: "256mb"}
            - {name: DOWN_AFTER_MS, value: "3000"}
          # Outlasts the minute for which a restarted master may hold back.
          livenessProbe:
            exec: {command: [sh, /etc/berth/redis.sh, sentinel-alive]}
            initialDelaySeconds: 90
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: script, mountPath: /etc/berth, readOnly: true}
          ports:
            - {name: sentinel, containerPort: 26379}
          readinessProbe:
            exec: {command: [sh, /etc/berth/redis.sh, sentinel-alive]}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            limits:
              memory: 64Mi
            requests:
              cpu: 10m
              memory: 32Mi
---
# Source: berth/templates/flowschema.yaml
# Every batch waits for one write to the Lease, which must not queue behind Berth's own binds.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: berth-system-berth-leader-election
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  # Binds that a webhook holds up in one namespace must not queue before another's.
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: berth
            namespace: "berth-system"
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: ["*"]
          namespaces: ["kube-system"]
---
# Source: berth/templates/flowschema.yaml
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: berth-system-berth-workload-high
  labels:
    app.kubernetes.io/name: berth
    app.kubernetes.io/instance: "berth"
    app.kubernetes.io/component: scheduler
spec:
  priorityLevelConfiguration: {name: workload-high}
  matchingPrecedence: 800
  # Binds that a webhook holds up in one namespace must not queue before another's.
  distinguisherMethod: {type: ByNamespace}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount:
            name: berth
            namespace: "berth-system"
      resourceRules:
        - apiGroups: ["*"]
          resources: ["*"]
          verbs: ["*"]
          namespaces: ["*"]
          clusterScope: true

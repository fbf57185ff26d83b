# A plain Prometheus rule file. It expects the replicas to be scraped as the job "berth", because
# kube-scheduler exports many of the same names; the chart substitutes the release's own job.
groups:
  - name: berth
    rules:
      - alert: BerthNoLeader
        expr: (sum(leader_election_master_status{job="berth"}) or vector(0)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No Berth replica leads, so none of its pods is being scheduled.
      # A standby that is cut off cannot see the leader work, so a leader's word comes first. There
      # is no `for`: the metric is a duration already, and its cause may change during one stall.
      - alert: BerthStalled
        expr: |
          max by (cause) (berth_stall_seconds{job="berth"}) > 60
          unless on () (
            max by (instance) (berth_stall_seconds{job="berth"}) == 0
            and on (instance) leader_election_master_status{job="berth"} == 1
          )
        labels: {severity: critical}
        annotations:
          summary: "Pods wait and Berth decides nothing (cause: {{ $labels.cause }})."
      - alert: BerthBacklogWithoutBinds
        expr: |
          max(scheduler_pending_pods{job="berth",queue="active"}) > 0
          unless sum(rate(berth_binds_total{job="berth",result="bound"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pods wait in Berth's active queue and none is being bound.
      # The epoch counts terms across restarts, which no one process's counter does. A rolling
      # upgrade of three replicas adds up to three.
      - alert: BerthLeadershipFlapping
        expr: |
          max(max_over_time(berth_epoch{job="berth"}[15m]))
          - max(max_over_time(berth_epoch{job="berth"}[15m] offset 15m)) > 5
        labels: {severity: warning}
        annotations:
          summary: Berth's leader changed more than five times in 15 minutes.
      - alert: BerthWatchStale
        expr: max by (pod) (berth_watch_stale_seconds{job="berth"}) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A Berth replica has lost a watch on the API server.
      - alert: BerthOldIntents
        expr: max(berth_oldest_intent_age_seconds{job="berth"}) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Berth holds room for a bind whose outcome it has not seen.
      - alert: BerthUnfencedPods
        expr: max(berth_unfenced_pods{job="berth"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Berth cannot change some pending pods, so an old bind of theirs could still land.
      # Half of the ten minutes after which, by default, a wait for volumes is given up.
      - alert: BerthPodWaitsBeforeBind
        expr: max(berth_oldest_waiting_pod_age_seconds{job="berth"}) > 300
        labels: {severity: warning}
        annotations:
          summary: A pod has held a node for five minutes and cannot be bound yet.
      # The one rule that needs kube-state-metrics.
      - alert: BerthRedisSharesNode
        expr: count by (node) (max by (node, pod) (kube_pod_info{created_by_name="berth-redis",node!=""})) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Redis would be lost with node {{ $labels.node }}, which has most of its members."
      - alert: BerthWorkerFallback
        expr: |
          sum(rate(berth_shard_fallbacks_total{job="berth"}[5m]))
          / sum(rate(berth_shard_evaluations_total{job="berth"}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Berth's leader evaluates over a tenth of the shards in place of its workers.
      - alert: BerthRedisDown
        expr: max(berth_redis_up{job="berth"}) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: No Berth replica can use Redis.
      - alert: BerthLeadsWithoutRedis
        expr: max(berth_leading_without_redis{job="berth"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Berth's leader runs without Redis, so it has no workers and fails over more slowly.

# For `promtool test rules`: each alert stays quiet in the nearest healthy case, then fires.
rule_files: [../../deploy/helm/berth/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a leader is lost while kube-scheduler still has one
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="berth",pod="a"}', values: 1x4 0x20}
      - {series: 'leader_election_master_status{job="berth",pod="b"}', values: 0x5 1x4 0x10}
      - {series: 'leader_election_master_status{job="kube-scheduler"}', values: 1x30}
    alert_rule_test:
      - {alertname: BerthNoLeader, eval_time: 5m}
      - {alertname: BerthNoLeader, eval_time: 10m}
      - alertname: BerthNoLeader
        eval_time: 12m
        exp_alerts: &no-leader
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No Berth replica leads, so none of its pods is being scheduled.

  - name: no replica is scraped at all
    interval: 1m
    alert_rule_test:
      - {alertname: BerthNoLeader, eval_time: 2m, exp_alerts: *no-leader}

  - name: a standby is cut off, then the leader stalls, then nobody leads
    interval: 1m
    input_series:
      - {series: 'leader_election_master_status{job="berth",instance="a"}', values: 1x7 0x3}
      - {series: 'leader_election_master_status{job="berth",instance="b"}', values: 0x11}
      - {series: 'berth_stall_seconds{job="berth",instance="a",cause="lease"}', values: 0x4 30 90 150 0x3}
      - {series: 'berth_stall_seconds{job="berth",instance="a",cause="redis"}', values: 0x7 210+60x3}
      - {series: 'berth_stall_seconds{job="berth",instance="b",cause="redis"}', values: 0 70+60x2 0x7}
    alert_rule_test:
      - {alertname: BerthStalled, eval_time: 3m}
      - {alertname: BerthStalled, eval_time: 5m}
      - alertname: BerthStalled
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, cause: lease}
            exp_annotations:
              summary: "Pods wait and Berth decides nothing (cause: lease)."
      - alertname: BerthStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, cause: redis}
            exp_annotations:
              summary: "Pods wait and Berth decides nothing (cause: redis)."

  - name: an idle cluster with parked pods, a backlog that moves, and one that does not
    interval: 1m
    input_series:
      - {series: 'scheduler_pending_pods{job="berth",queue="unschedulable"}', values: 9x40}
      - {series: 'scheduler_pending_pods{job="berth",queue="active"}', values: 0x10 500x30}
      - {series: 'berth_binds_total{job="berth",result="bound"}', values: 0x10 100+100x9 1000x20}
      - {series: 'berth_binds_total{job="berth",result="refused"}', values: 0+5x40}
    alert_rule_test:
      - {alertname: BerthBacklogWithoutBinds, eval_time: 10m}
      - {alertname: BerthBacklogWithoutBinds, eval_time: 20m}
      - alertname: BerthBacklogWithoutBinds
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Pods wait in Berth's active queue and none is being bound.

  - name: a rolling upgrade, then a new leader every minute
    interval: 1m
    input_series:
      - {series: 'berth_epoch{job="berth",pod="old"}', values: 40x20 stale}
      - {series: 'berth_epoch{job="berth",pod="new"}', values: _x20 0 41 42 43x20 44+1x10}
    alert_rule_test:
      - {alertname: BerthLeadershipFlapping, eval_time: 25m}
      - alertname: BerthLeadershipFlapping
        eval_time: 52m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Berth's leader changed more than five times in 15 minutes.

  - name: one replica's watch recovers, then does not
    interval: 1m
    input_series:
      - {series: 'berth_watch_stale_seconds{job="berth",pod="a",kind="Pod"}', values: 0 30 90 0 30+60x9}
      - {series: 'berth_watch_stale_seconds{job="berth",pod="b",kind="Pod"}', values: 0x13}
    alert_rule_test:
      - {alertname: BerthWatchStale, eval_time: 2m}
      - alertname: BerthWatchStale
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning, pod: a}
            exp_annotations:
              summary: A Berth replica has lost a watch on the API server.

  - name: intents close slowly, then not at all
    interval: 1m
    input_series:
      - {series: 'berth_oldest_intent_age_seconds{job="berth"}', values: 30x5 70+60x5}
    alert_rule_test:
      - {alertname: BerthOldIntents, eval_time: 5m}
      - alertname: BerthOldIntents
        eval_time: 9m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Berth holds room for a bind whose outcome it has not seen.

  - name: a fence fails once, then for good
    interval: 1m
    input_series:
      - {series: 'berth_unfenced_pods{job="berth"}', values: 0 3 0 1x5}
    alert_rule_test:
      - {alertname: BerthUnfencedPods, eval_time: 1m}
      - alertname: BerthUnfencedPods
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Berth cannot change some pending pods, so an old bind of theirs could still land.

  - name: a slow provisioner, then one that is gone
    interval: 1m
    input_series:
      - {series: 'berth_oldest_waiting_pod_age_seconds{job="berth"}', values: 0+60x4 0+60x8}
    alert_rule_test:
      - {alertname: BerthPodWaitsBeforeBind, eval_time: 4m}
      - alertname: BerthPodWaitsBeforeBind
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A pod has held a node for five minutes and cannot be bound yet.

  - name: one shard in a hundred falls back, then half
    interval: 1m
    input_series:
      - {series: 'berth_shard_evaluations_total{job="berth",by="worker"}', values: 0+99x20 2030+50x25}
      - {series: 'berth_shard_evaluations_total{job="berth",by="leader"}', values: 0+1x20 70+50x25}
      - {series: 'berth_shard_fallbacks_total{job="berth",cause="late"}', values: 0+1x20 70+50x25}
    alert_rule_test:
      - {alertname: BerthWorkerFallback, eval_time: 20m}
      - alertname: BerthWorkerFallback
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Berth's leader evaluates over a tenth of the shards in place of its workers.

  - name: two Redis members wait, and then share a node
    interval: 1m
    input_series:
      - {series: 'kube_pod_info{created_by_name="berth-redis",pod="0",node="a"}', values: 1x20}
      - {series: 'kube_pod_info{created_by_name="berth-redis",pod="1"}', values: 1x9 stale}
      - {series: 'kube_pod_info{created_by_name="berth-redis",pod="2"}', values: 1x20}
      - {series: 'kube_pod_info{created_by_name="berth-redis",pod="1",node="a"}', values: _x10 1x10}
    alert_rule_test:
      - {alertname: BerthRedisSharesNode, eval_time: 9m}
      - alertname: BerthRedisSharesNode
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, node: a}
            exp_annotations:
              summary: Redis would be lost with node a, which has most of its members.

  - name: one replica loses Redis, then all do
    interval: 1m
    input_series:
      - {series: 'berth_redis_up{job="berth",pod="a"}', values: 0x10}
      - {series: 'berth_redis_up{job="berth",pod="b"}', values: 1x5 0x5}
    alert_rule_test:
      - {alertname: BerthRedisDown, eval_time: 5m}
      - alertname: BerthRedisDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: No Berth replica can use Redis.

  - name: the leader is without Redis for a moment, then for long
    interval: 1m
    input_series:
      - {series: 'berth_leading_without_redis{job="berth",pod="a"}', values: 1x2 0x2 1x10}
      - {series: 'berth_leading_without_redis{job="berth",pod="b"}', values: 0x16}
    alert_rule_test:
      - {alertname: BerthLeadsWithoutRedis, eval_time: 8m}
      - alertname: BerthLeadsWithoutRedis
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Berth's leader runs without Redis, so it has no workers and fails over more slowly.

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
        labels: {severity: critical}
        annotations:
          summary: No Berth replica can use Redis.

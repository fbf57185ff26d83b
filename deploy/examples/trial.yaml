# Chart values: the three pods that keep Berth's promises. The leader does the workers' share.
# While the one Redis restarts, the leader goes on without it.
scheduler:
  replicas: 2
  resources:
    requests: {cpu: 100m}
worker:
  replicas: 0
redis:
  members: 1
placement:
  whenUnsatisfiable: ScheduleAnyway

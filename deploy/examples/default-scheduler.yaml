# Chart values: Berth takes kube-scheduler's place. See bootstrap-scheduler.yaml.
schedulerName: default-scheduler
placement:
  schedulerName: bootstrap-scheduler

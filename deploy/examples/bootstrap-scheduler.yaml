# kube-scheduler's --config once Berth is default-scheduler. It keeps running under another name,
# to place Berth's own pods and whatever they need in order to start.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
leaderElection:
  # Berth will not be default-scheduler while kube-system/kube-scheduler is being renewed. The
  # built-in role allows a Lease of that name in any namespace.
  resourceNamespace: kube-public
profiles:
  - schedulerName: bootstrap-scheduler

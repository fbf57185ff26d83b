"""`berth bench`: Berth beside the real kube-scheduler, and Berth's own limits."""

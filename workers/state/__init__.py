"""What the rules read: the cluster's objects, the node table and the pod index."""

"""Talks to scheduler extenders, in kube-scheduler's wire format."""

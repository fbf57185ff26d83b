apiVersion: v2
name: berth
description: A highly available Kubernetes scheduler that explains its decisions
type: application
version: 0.3.0
appVersion: 0.3.0

#!/bin/sh
# Prints the plain manifests: deploy/render.sh >deploy/manifests/berth.yaml
set -eu

cat <<EOF
# Generated from the Helm chart by deploy/render.sh. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: berth-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
EOF
# The password is left to the installer: one that is committed is no secret.
helm template berth "$(dirname "$0")/helm/berth" --namespace berth-system \
  --set image.repository=registry.example.com/berth --set redis.passwordSecret=berth-redis

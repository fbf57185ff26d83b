#!/bin/sh
# Writes the files that are generated from the Helm chart, under this checkout or the directory given.
set -eu

deploy=$(dirname "$0")
root=${1:-$deploy/..}
header="# Generated from the Helm chart by deploy/render.sh. Do not edit."

render() {
  helm template berth "$deploy/helm/berth" --set image.repository=registry.example.com/berth "$@"
}

# The password is left to the installer: one that is committed is no secret.
manifests=$(render --namespace berth-system --set redis.passwordSecret=berth-redis)
# What the sandbox grants its replicas, with the rules that only some profiles get.
roles=$(render --namespace berth-sandbox \
  --show-only templates/rbac.yaml --show-only templates/flowschema.yaml \
  --values "$deploy/examples/default-scheduler.yaml" --set schedulerName=berth \
  --set 'config.profiles[0].schedulerName=default-scheduler,config.profiles[1].schedulerName=volcano')
crds=$(render --show-only templates/crds.yaml --set installCRDs=true,installQueueCRDs=true)

mkdir -p "$root/deploy/manifests" "$root/cluster/lab/sandbox"
cat >"$root/deploy/manifests/berth.yaml" <<EOF
$header
apiVersion: v1
kind: Namespace
metadata:
  name: berth-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
$manifests
EOF
printf '%s\n' "$header" "$roles" >"$root/cluster/lab/sandbox/roles.yaml"
printf '%s\n' "$header" "$crds" >"$root/cluster/lab/sandbox/crds.yaml"

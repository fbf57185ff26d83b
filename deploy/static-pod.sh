#!/bin/sh
# Swaps kube-scheduler's static pod for Berth's, and back. Run it as root on a control-plane node.
#
#   install [NAMESPACE]  start Berth here, or update it, from the chart's release in kube-system
#   stop                 end Berth here, and delete its files
#   restore              start kube-scheduler here again
set -eu
umask 077

ROOT=/etc/kubernetes
FILES=$ROOT/berth
MANIFEST=$ROOT/manifests/berth.yaml
KUBE_SCHEDULER=$ROOT/manifests/kube-scheduler.yaml
SET_ASIDE=$ROOT/kube-scheduler.yaml
export KUBECONFIG="${KUBECONFIG:-$ROOT/admin.conf}"

fail() {
  echo "$1" >&2
  exit 1
}

# get OBJECT TEMPLATE
get() { kubectl --namespace "$namespace" get "$1" --output "go-template=$2"; }

# Into a folder of its own, so that a failure changes nothing.
fetch() {
  source=$(kubectl --namespace "$namespace" get configmaps --output name \
    --selector app.kubernetes.io/name=berth,app.kubernetes.io/component=static-pod)
  [ "$(echo "$source" | wc -w)" = 1 ] ||
    fail "The namespace $namespace must have one release of Berth with staticPod.enabled."
  mkdir "$new/config"
  get "$source" '{{.data.config}}' >"$new/config/config.yaml"
  get "$source" '{{.data.manifest}}' >"$new/manifest"
  get "$source" '{{.data.secrets}}' >"$new/secrets"
  while read -r file secret key; do
    mkdir -p "$(dirname "$new/$file")"
    get "secret/$secret" "{{index .data \"$key\" | base64decode}}" >"$new/$file"
  done <"$new/secrets"

  # By address, because the cluster's DNS may be waiting for Berth.
  sentinels=
  services=$(get "$source" '{{.data.sentinels}}')
  for service in $services; do
    sentinels=$sentinels,$(get "service/$service" '{{.spec.clusterIP}}'):26379
  done
  if [ -n "$sentinels" ]; then
    password=$(cat "$new/redis-password")
    echo "sentinel://:$password@${sentinels#,}/berth?sentinel_password=$password" >"$new/redis-url"
    rm "$new/redis-password"
  fi
  rm "$new/secrets"
}

install() {
  [ -f $ROOT/scheduler.conf ] || fail "There is no $ROOT/scheduler.conf for Berth to sign in with."
  new=$(mktemp -d $ROOT/berth.XXXXXX)
  trap 'rm -rf "$new"' EXIT
  fetch
  # The kubelet restarts the pod only if its manifest differs.
  sed "s/INSTALLED_AT/\"$(date -u +%Y-%m-%dT%H:%M:%SZ)\"/" "$new/manifest" >$ROOT/berth.yaml
  rm "$new/manifest"
  mkdir -p $FILES
  cp -R "$new/." $FILES
  [ ! -e $KUBE_SCHEDULER ] || mv $KUBE_SCHEDULER $SET_ASIDE
  mv $ROOT/berth.yaml $MANIFEST
  echo "Berth starts here, and leads once no kube-scheduler runs on any node."
}

case ${1:-} in
install)
  namespace=${2:-kube-system}
  install
  ;;
stop)
  rm -rf $MANIFEST $FILES
  echo "Berth stops here. When it has stopped on every node, run restore on each."
  ;;
restore)
  [ ! -e $MANIFEST ] || fail "Berth still runs here. First run stop, on every node."
  [ -e $SET_ASIDE ] ||
    fail "There is no $SET_ASIDE. Write a new manifest: kubeadm init phase control-plane scheduler"
  [ ! -e $KUBE_SCHEDULER ] || fail "There is a newer $KUBE_SCHEDULER. Keep it, and delete $SET_ASIDE."
  mv $SET_ASIDE $KUBE_SCHEDULER
  echo "kube-scheduler starts here."
  ;;
*) fail "Usage: $0 install [NAMESPACE] | stop | restore" ;;
esac

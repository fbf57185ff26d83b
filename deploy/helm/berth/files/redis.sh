#!/bin/sh
# One member of a Redis set of three, or one, under Sentinel. It keeps nothing on disk, because Berth
# can rebuild everything from the API server.
#
# MEMBERS        "HOST:REDIS_PORT:SENTINEL_PORT ..." in the order of the pods' ordinals
# POD_NAME       ends in this member's ordinal
# POD_IP         where to listen
# REDISCLI_AUTH  the password, which stays out of every process's arguments
# MAX_MEMORY, DOWN_AFTER_MS, and a writable working directory that lasts no longer than POD_IP
set -eu
umask 077

SET=berth
# How long a restarted master holds back for the sake of its replicas' data.
PATIENCE_SECONDS=60

host() { echo "$1" | cut -d: -f1; }
redis_port() { echo "$1" | cut -d: -f2; }
sentinel_port() { echo "$1" | cut -d: -f3; }

SELF=$(echo "$MEMBERS" | cut -d' ' -f$((${POD_NAME##*-} + 1)))
PEERS=$(echo "$MEMBERS" | tr ' ' '\n' | grep -vxF "$SELF" || true)

# ask HOST PORT COMMAND...: prints nothing if the server is down or frozen.
ask() {
  ask_host=$1 ask_port=$2
  shift 2
  timeout 2 redis-cli -h "$ask_host" -p "$ask_port" "$@" 2>/dev/null | tr -d '\r'
}

# Addresses are "HOST PORT" from here on, as Redis's configuration has them.
redis_of() { echo "$(host "$1") $(redis_port "$1")"; }

# A Sentinel that missed a failover still names the old master, so the latest epoch wins.
master_by_sentinels() {
  for member in $MEMBERS; do
    ask "$(host "$member")" "$(sentinel_port "$member")" sentinel master $SET | awk '
      NR % 2 { key = $0; next }
      { field[key] = $0 }
      END { if ("ip" in field) print field["config-epoch"], field["ip"], field["port"] }'
  done | sort -n | tail -n 1 | cut -d' ' -f2-
}

master_by_servers() {
  for member in $MEMBERS; do
    if [ "$(ask "$(host "$member")" "$(redis_port "$member")" role | head -n 1)" = master ]; then
      redis_of "$member"
      return
    fi
  done
}

current_master() {
  found=$(master_by_sentinels)
  [ -n "$found" ] || found=$(master_by_servers)
  echo "${found:-$(redis_of "${MEMBERS%% *}")}"
}

# False while no peer answers: their silence says nothing about their data.
peers_are_empty() {
  [ -n "$PEERS" ] || return 0
  most=$(for peer in $PEERS; do
    ask "$(host "$peer")" "$(redis_port "$peer")" dbsize
  done | grep -x '[0-9][0-9]*' | sort -n | tail -n 1)
  [ "$most" = 0 ]
}

check_password() {
  case $REDISCLI_AUTH in '' | *[!A-Za-z0-9._~-]*)
    echo "The Redis password must consist of letters, digits and ._~-" >&2
    exit 2
    ;;
  esac
}

run_server() {
  # A master that comes back empty before Sentinel notices would have its replicas copy the
  # emptiness. It stays down instead, until one of them is promoted.
  give_up=$(($(date +%s) + PATIENCE_SECONDS))
  while master=$(current_master) && [ "$master" = "$(redis_of "$SELF")" ]; do
    if peers_are_empty || [ "$(date +%s)" -ge $give_up ]; then
      master="no one"
      break
    fi
    echo "Empty, yet named master: waiting for a failover, or for an empty peer"
    sleep 0.5
  done
  cat >redis.conf <<EOF
bind $POD_IP
port $(redis_port "$SELF")
replica-announce-ip $(host "$SELF")
replicaof $master
requirepass $REDISCLI_AUTH
masterauth $REDISCLI_AUTH
save ""
repl-diskless-sync-delay 0
# The working directory is too small for a copy of the data.
repl-diskless-load swapdb
maxmemory $MAX_MEMORY
maxmemory-policy noeviction
# A master cut off from both replicas stops renewing the lock of a leader cut off with it.
min-replicas-to-write $([ -n "$PEERS" ] && echo 1 || echo 0)
min-replicas-max-lag 5
EOF
  exec redis-server ./redis.conf
}

# A replaced pod must not count as a fourth Sentinel, which would raise the majority.
sentinel_id() { echo "$1" | sha1sum | cut -c1-40; }

sentinel_configuration() {
  master=$(current_master)
  cat <<EOF
bind $POD_IP
port $(sentinel_port "$SELF")
requirepass $REDISCLI_AUTH
sentinel myid $(sentinel_id "$SELF")
sentinel announce-ip $(host "$SELF")
sentinel monitor $SET $master 2
sentinel auth-pass $SET $REDISCLI_AUTH
sentinel down-after-milliseconds $SET $DOWN_AFTER_MS
sentinel failover-timeout $SET $((DOWN_AFTER_MS * 3))
EOF
  # Discovery goes through the master, so it cannot be relied on when the master is down.
  for member in $MEMBERS; do
    [ "$(redis_of "$member")" = "$master" ] ||
      echo "sentinel known-replica $SET $(redis_of "$member")"
  done
  for peer in $PEERS; do
    echo "sentinel known-sentinel $SET $(host "$peer") $(sentinel_port "$peer") $(sentinel_id "$peer")"
  done
}

run_sentinel() {
  # Sentinel records its votes in this file, so a restarted container keeps it.
  if [ ! -e sentinel.conf ]; then
    sentinel_configuration >sentinel.new
    mv sentinel.new sentinel.conf
  fi
  exec redis-server ./sentinel.conf --sentinel
}

# Before a planned stop, so that clients need not wait for the master to be found dead. It asks
# the peers because this pod's Sentinel is stopping too.
hand_over() {
  [ "$(master_by_sentinels)" = "$(redis_of "$SELF")" ] || return 0
  for peer in $PEERS; do
    [ "$(ask "$(host "$peer")" "$(sentinel_port "$peer")" sentinel failover $SET)" = OK ] || continue
    for _ in $(seq 20); do
      [ "$(master_by_sentinels)" = "$(redis_of "$SELF")" ] || return 0
      sleep 0.5
    done
    return 0
  done
}

case $1 in
server) check_password && run_server ;;
sentinel) check_password && run_sentinel ;;
hand-over) hand_over ;;
server-alive) ask "$POD_IP" "$(redis_port "$SELF")" ping | grep -qE '^(PONG|LOADING)' ;;
# A rollout or a drain moves on only when this member holds the data again.
server-ready)
  ask "$POD_IP" "$(redis_port "$SELF")" info replication |
    grep -qxE 'role:master|master_link_status:up'
  ;;
sentinel-alive) ask "$POD_IP" "$(sentinel_port "$SELF")" ping | grep -qx PONG ;;
*)
  echo "Unknown command: $1" >&2
  exit 2
  ;;
esac

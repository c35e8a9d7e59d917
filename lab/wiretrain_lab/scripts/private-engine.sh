#!/bin/sh
# Usage: private-engine.sh start DATA RUNTIME GROUP
#        private-engine.sh purge DATA RUNTIME
set -eu
PATH=$PATH:/usr/sbin:/sbin
verb=$1 data=$2 runtime=$3

# The program is matched too, because after a kill the recorded id may be a zombie's or another process's.
daemon() { start-stop-daemon --quiet --pidfile "$runtime/docker.pid" --exec "$(command -v dockerd)" "$@"; }

case $verb in
start)
    daemon --status && exit
    mkdir -p "$data" "$runtime"
    # dockerd takes any live process with a recorded id for itself, or for its containerd.
    rm -f "$runtime/docker.pid" "$runtime/exec/containerd/containerd.pid"
    echo '{}' >"$data/daemon.json"
    # The last five flags keep the engine away from this machine's firewall and forwarding.
    daemon --start --background --no-close -- \
        --config-file="$data/daemon.json" --data-root="$data/docker" --exec-root="$runtime/exec" \
        --pidfile="$runtime/docker.pid" --host="unix://$runtime/docker.sock" --group="$4" \
        --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
        </dev/null >"$data/dockerd.log" 2>&1
    ;;
purge)
    daemon --stop --oknodo --retry=TERM/60/KILL/5
    # dockerd leaves mounts behind, such as that of its default network namespace.
    findmnt --raw --noheadings --output=TARGET | grep -e "^$data/" -e "^$runtime/" | sort -r | xargs -r umount
    rm -rf "$data" "$runtime"
    ;;
esac

#!/bin/sh
# Usage: make-seed.sh ARGUMENTS-OF-DOCKER-IMPORT...
# Runs in a container. Leaves in /seed/docker the data of an engine that holds one image.
set -eu

rm -rf /seed/docker
dockerd --data-root=/seed/docker --storage-driver=overlay2 --bridge=none --iptables=false --log-level=error &
timeout 60 sh -c 'until docker version >/dev/null 2>&1; do sleep 0.1; done'
docker import "$@"
kill $!
wait
# Hosts trust this mark, so it must not reach the disk before the data.
sync --file-system /seed
touch /seed/complete

#!/bin/sh
# Starts a Ray cluster on the job's hosts, and runs the given command on the first, which is the head.
# The cluster ends with that command.
set -eu
: "${RAY_AUTH_TOKEN:?all nodes need the same one. Give it with --secret RAY_AUTH_TOKEN}"
export RAY_AUTH_MODE=token
# With its usage reports off, Ray would still report that they are, and without this file it would ask the
# cloud providers' metadata addresses where it runs.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
echo 'provider: {type: local}' >"$HOME/ray_bootstrap_config.yaml"
# Ray would advertise the address of the default route, which is not on the mesh.
address=$(ip -4 -brief address show wg0 | awk '{ sub("/.*", "", $3); print $3 }')
export RAY_ADDRESS="$MASTER_ADDR:6379"
ray="python3 -m ray.scripts.scripts"

if [ "$NODE_RANK" = 0 ]; then
    # The dashboard can start jobs, so it listens only inside the node. `wiretrain forward` reaches it there.
    $ray start --head --port=6379 --node-ip-address="$address" --dashboard-host=127.0.0.1 ${RAY_START_FLAGS:-}
    "$@"
else
    $ray start --address="$RAY_ADDRESS" --node-ip-address="$address" ${RAY_START_FLAGS:-}
    # Until the head has gone. If that was a failure, the head's own status says so.
    while python3 -S -c "import socket; socket.create_connection(('$MASTER_ADDR', 6379), 60)" 2>/dev/null; do
        sleep 2
    done
fi

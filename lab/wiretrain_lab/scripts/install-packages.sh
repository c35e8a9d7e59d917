#!/bin/sh
# Usage: install-packages.sh PACKAGE...
# Installs packages without starting their services: a system Docker engine would rewrite the firewall.
set -eu

policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
    trap 'rm -f $policy' EXIT
    trap 'exit 1' HUP INT TERM
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod 755 $policy
fi

# One broken third-party source fails the update. The install says so if that matters.
apt-get update --quiet || true
DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends \
    -o DPkg::Lock::Timeout=120 "$@"

# Nor should that engine start at the next boot.
if [ "$1" = docker.io ] && [ -d /run/systemd/system ]; then
    systemctl disable docker.service docker.socket
fi

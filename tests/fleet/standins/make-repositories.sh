#!/bin/bash
# Usage: make-repositories.sh OWNER
# Runs in the lab's node image, without a network. Makes stand-in repositories in /out, with the layout
# and the signatures of the real ones, from the Debian packages in /debs and the programs in /nvidia.
set -euo pipefail
trap 'chown -R "$1" /out' EXIT
cd /tmp

printf 'deb [trusted=yes] copy:/debs/%s ./\n' node tools >/etc/apt/sources.list
apt-get update -qq

# Usage: unpack FOLDER PACKAGE...  It takes along the dependencies that the image lacks.
unpack() {
    apt-get install -qq --download-only --no-install-recommends "${@:2}"
    for deb in /var/cache/apt/archives/*.deb; do dpkg-deb --extract "$deb" "$1"; done
    apt-get clean
}

# Usage: pack NAME REPOSITORY [TAG]  Makes an RPM of the folder NAME.
pack() {
    rm -rf "$1"/{etc,usr/share}
    {
        printf '%s\n' "Name: $1" "Version: 1" "Release: 1" "Summary: Stand-in" "License: Various"
        printf '%s\n' "AutoReqProv: no" "${3:-}" %description Stand-in %files
        find "$1" ! -type d -printf '"/%P"\n'
    } >spec
    rpmbuild --quiet -bb --buildroot="$PWD/$1" --define="_rpmdir $2" --define='_binary_payload w.ufdio' \
        --define='_build_id_links none' spec
}

unpack wireguard-tools wireguard-tools
unpack wireguard-go wireguard-go
unpack iproute iproute2
unpack iptables-nft iptables
ln -s iptables-nft iptables-nft/usr/sbin/iptables
rm iptables-nft/usr/lib/*/libmnl.* iptables-nft/usr/lib/*/libxtables.* # iproute has them too.
for deb in /debs/host/docker{.io,-cli}_*.deb; do dpkg-deb --extract "$deb" docker-ce; done
install -D --target-directory=nvidia-container-toolkit/usr/bin /nvidia/nvidia-container-*

apt-get install -qq --no-install-recommends apt-utils createrepo-c gnupg rpm
gpg --batch --passphrase= --quick-generate-key stand-in@lab.example rsa2048 sign never

# Rocky has iptables only under the name of its back end.
pack iptables-nft /out/rocky "Provides: iptables"
for name in wireguard-tools wireguard-go iproute; do pack $name /out/rocky; done
createrepo_c --quiet /out/rocky

# Docker signs each package.
docker=/out/docker/9/$(uname -m)/stable
pack docker-ce "$docker"
rpmsign --addsign --define='_gpg_name stand-in@lab.example' --define='__gpg /usr/bin/gpg' "$docker"/*/*.rpm
createrepo_c --quiet "$docker"
gpg --armor --export >/out/docker/gpg

# NVIDIA signs the indexes.
architecture=$(dpkg --print-architecture)
debs=/out/nvidia/stable/deb/$architecture rpms=/out/nvidia/stable/rpm/$(uname -m)
mkdir -p "$debs"
cp -r nvidia-container-toolkit deb
printf '%s\n' "Package: nvidia-container-toolkit" "Version: 1" "Architecture: $architecture" \
    "Maintainer: stand-in@lab.example" "Description: Stand-in" | install -D -m644 /dev/stdin deb/DEBIAN/control
dpkg-deb --build deb "$debs"
(cd "$debs" && apt-ftparchive packages . >Packages && apt-ftparchive release . | gpg --clearsign >/tmp/InRelease)
mv InRelease "$debs"
pack nvidia-container-toolkit "$rpms"
createrepo_c --quiet "$rpms"
gpg --armor --detach-sign "$rpms/repodata/repomd.xml"
gpg --armor --export >/out/nvidia/gpgkey

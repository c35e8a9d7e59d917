#!/bin/sh
# with-state.sh STATE COMMAND...: runs a command that finds the folder STATE at /wiretrain, and STATE/data at
# /job. Any user can read the folders that SHARED names, even if they lie in root's home.
#
# A mount point in / would appear on the machine itself, so the command gets a root of its own, made of
# the machine's folders. Run this only in a Node, whose /run and mounts are private.
set -eu
state=$1
root=/run/root
shift

mkdir -p "$root/run" "$root/wiretrain" "$root/job" "$state/data"
mount --bind "$state" "$root/wiretrain"
mount --bind "$state/data" "$root/job"
for folder in ${SHARED:-}; do
    case $folder in /root/* | /home/*)
        mkdir -p "$root$folder"
        mount --bind "$folder" "$root$folder"
    esac
done
for entry in /*; do
    if [ -L "$entry" ]; then
        cp -P "$entry" "$root"
    elif [ -d "$entry" ] && [ ! -e "$root$entry" ]; then
        mkdir "$root$entry"
        mount --rbind "$entry" "$root$entry"
    fi
done
exec chroot "$root" "$@"

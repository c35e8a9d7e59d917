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
# A supervisor may add its workers' user. Each start gets fresh copies, as a new container does.
for list in passwd group; do
    copy=$(mktemp /run/$list.XXXXXX)
    cp -p /etc/$list "$copy"
    mount --bind "$copy" "$root/etc/$list"
done
# A supervisor adds a file to its Python's site-packages, which must never reach the machine's own. With the
# file STATE/read-only, or on a kernel without overlays, that folder is read-only as in some images.
for word; do
    case $word in */bin/python*)
        for site in $("$word" -I -c 'import site; print(*site.getsitepackages())'); do
            [ -d "$root$site" ] || continue
            layer=$(mktemp -d /run/layer.XXXXXX)
            mkdir "$layer/upper" "$layer/work"
            if [ -e "$state/read-only" ] ||
                ! mount -t overlay -o "lowerdir=$site,upperdir=$layer/upper,workdir=$layer/work" overlay "$root$site"
            then
                mount --bind -o ro "$site" "$root$site"
            fi
        done
    esac
done
exec chroot "$root" "$@"

#!/bin/bash
# The first process of a test host: real sshd, and with `docker`, a Docker engine and RDMA devices.
# Arguments: the lab's folder, the host's name, its address, and `docker`, `plain`, `musl` or `instance`.
# An instance has a system of its own to change, and runs the user data in its folder.
set -euo pipefail
lab=$1 name=$2 address=$3 kind=$4
folder=$lab/hosts/$name
cd "$folder"
hostname "$name"

mkdir -p dev home/trainer home/jumper tmp keys
chown trainer: home/trainer
chmod 1777 tmp
mount -t tmpfs -o mode=755 tmpfs dev
for device in null zero full random urandom tty fuse; do
    if [[ -e /dev/$device ]]; then cp -a "/dev/$device" dev/; fi
done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666,mode=620,gid=5 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
mount --rbind dev /dev
mount -t tmpfs tmpfs /run
# A private /tmp, so that a file which was never sent to this host is not found here.
mount --bind tmp /tmp
mount --bind home /home
if [[ $kind == instance ]]; then
    # shellcheck source=xtask/scripts/instance.sh
    . "$lab/scripts/instance.sh"
else
    mount --bind "$lab/tools" /usr/local/bin
fi

ip link set lo up
until ip link show eth0 &>/dev/null; do sleep 0.02; done
ip address add "$address/24" dev eth0
ip link set eth0 up

if [[ $kind == docker ]]; then
    mkdir /dev/infiniband
    cp -a /dev/null /dev/infiniband/uverbs0
    bash "$lab/scripts/dockerd.sh" "$lab" "$folder" trainer
fi

confinement=()
if [[ $kind == musl ]]; then
    # Logins see only BusyBox and musl.
    mkdir -p /run/musl/{lib,proc,dev,home/jumper}
    tar -C /run/musl -xf "$lab/../busybox.tar"
    cp -L /lib/ld-musl-* /run/musl/lib/
    chown jumper /run/musl/home/jumper
    chmod 755 /run /run/musl
    chmod 1777 /run/musl/tmp
    mount --rbind /dev /run/musl/dev
    mount --bind /proc /run/musl/proc
    confinement=(-o 'ChrootDirectory /run/musl')
fi

[[ -e host-key ]] || ssh-keygen -q -t ed25519 -N '' -f host-key
cp "$lab/user-key.pub" keys/trainer
cp "$lab/jump-key.pub" keys/jumper
mkdir /run/sshd
/usr/sbin/sshd -f /dev/null -E "$folder/sshd.log" -h "$folder/host-key" -o "AuthorizedKeysFile $folder/keys/%u .ssh/authorized_keys" \
    -o 'StrictModes no' -o 'PasswordAuthentication no' -o 'KbdInteractiveAuthentication no' -o 'PidFile none' "${confinement[@]}"
if [[ $kind == instance ]]; then bash "$folder/user-data" & fi
touch ready
# As the first process, this also reaps orphans.
while :; do
    sleep 3600 &
    wait $!
done

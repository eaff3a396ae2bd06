#!/bin/sh
# Fills FOLDER with what the rig boots, on Debian 12 or later (amd64). Tools are installed with apt.
# The kernel and its modules are only unpacked: nothing is loaded or bound on this machine.
set -eu
here=$(dirname "$(readlink -f "$0")")
PATH=$PATH:/usr/sbin:/sbin
command -v apt-get >/dev/null || { echo "The rig takes its kernel from Debian. Run it on Debian 12 or later." >&2; exit 1; }
mkdir -p "$1" && cd "$1"

tools="qemu-system-x86 busybox-static nvme-cli kmod cpio xz-utils iproute2 libelf1 gcc make
       libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients libvirt-dev pkg-config zstd"
missing=$(for name in $tools; do dpkg-query -W -f '${Status}' "$name" 2>/dev/null | grep -q ' installed' || echo "$name"; done)
if [ -n "$missing" ] || [ ! -f version ]; then
    root=$([ "$(id -u)" = 0 ] || echo sudo)
    $root apt-get -qq update || echo "Some package lists are stale; going on with them." >&2
    $root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300 --no-install-recommends install $missing
fi

unpack() { for deb in ./*.deb; do dpkg -x "$deb" "$1" && rm "$deb"; done; }
depends() { apt-cache depends "$1" 2>/dev/null | awk -v p="$2" '$1 ~ /Depends:/ && $2 ~ p { print $2; exit }'; }

# The SR-IOV NIC, igb, came with QEMU 8. Debian 12 has it in backports, which get a package list of their own here.
if [ ! -d qemu ] && ! qemu-system-x86_64 -device help | grep -q '"igb"'; then
    release=$(. /etc/os-release && echo "$VERSION_CODENAME")
    mirror=$(apt-get indextargets --format '$(REPO_URI)' "Codename: $release" | head -1)
    mkdir -p apt/lists/partial apt/parts
    echo "deb $mirror $release-backports main" > apt/sources.list
    backports() {
        apt-get -qq -o Dir::Etc::SourceList="$PWD/apt/sources.list" -o Dir::Etc::SourceParts="$PWD/apt/parts" \
            -o Dir::Cache="$PWD/apt" -o Dir::State::Lists="$PWD/apt/lists" -o APT::Sandbox::User="$(id -un)" "$@"
    }
    backports update
    backports -t "$release-backports" download qemu-system-x86 qemu-system-common qemu-system-data seabios
    unpack qemu.new && mv qemu.new qemu && rm -r apt
fi

if [ ! -f version ]; then
    rm -rf linux mdev
    image=$(depends linux-image-6.12-amd64 '^linux-image-')
    version=${image:-$(depends linux-image-amd64 '^linux-image-')}
    version=${version#linux-image-}
    headers=linux-headers-$version source=linux-source-$(echo "$version" | cut -d. -f1,2)
    apt-get -qq -o APT::Sandbox::User="$(id -un)" download "linux-image-$version" "$headers" "$source" \
        "$(depends "$headers" common)" "$(depends "$headers" kbuild)"
    unpack linux
    [ -d linux/lib/modules ] || ln -s usr/lib linux/lib

    # The kernel's sample parents of mediated devices.
    mkdir mdev
    tar -xf "linux/usr/src/$source.tar.xz" -C mdev --strip-components=3 --wildcards '*/samples/vfio-mdev/*'
    echo 'obj-m := mtty.o mdpy.o mbochs.o' > mdev/Kbuild
    sed -i "s#/usr/src#$PWD/linux/usr/src#g" "linux/usr/src/$headers/Makefile"
    MAKEFLAGS= make -s -C "linux/usr/src/$headers" M="$PWD/mdev" CONFIG_DEBUG_INFO_BTF_MODULES= modules
    install -D -t "linux/lib/modules/$version/extra" mdev/*.ko
    depmod -b linux "$version"
    rm -r mdev linux/usr/src
    echo "$version" > version
fi

# A guest for libvirt to run inside the rig: the same kernel, unpacked so that it starts sooner, and a shell.
if [ ! -f nested/vmlinux ]; then
    mkdir -p nested
    image=linux/boot/vmlinuz-$(cat version)
    start=$(LC_ALL=C grep -abo -P '\x28\xb5\x2f\xfd' "$image" | head -1 | cut -d: -f1)
    tail -c "+$((start + 1))" "$image" | zstd -qdc > nested/vmlinux.new 2>/dev/null || [ -s nested/vmlinux.new ]  # it is padded
    mv nested/vmlinux.new nested/vmlinux
fi
rm -rf initramfs && mkdir -p initramfs/bin initramfs/sys initramfs/proc initramfs/dev
cp /bin/busybox initramfs/bin/ && install -m 755 "$here/nested-init" initramfs/init
(cd initramfs && find . | cpio -o -H newc --quiet) > nested/initrd

# An initramfs that holds just enough to mount this machine's root.
rm -rf initramfs && mkdir -p initramfs/bin initramfs/modules
cp /bin/busybox initramfs/bin/ && install -m 755 "$here/init" initramfs/init
modprobe -d linux -S "$(cat version)" --show-depends -a 9pnet_virtio 9p overlay | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
    { n=10; while read -r module; do xz -dcf "$module" > "initramfs/modules/$((n += 1)).ko"; done; }
(cd initramfs && find . | cpio -o -H newc --quiet) > initrd && rm -r initramfs

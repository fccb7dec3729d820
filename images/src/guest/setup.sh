#!/bin/sh
# Turns the fresh Debian system in $1 into the base template, and downloads the kernel's package into $KERNEL_DIR
# and BusyBox's into $SHELL_DIR.
set -eu
root=$1
umask 022

(
    cd "$KERNEL_DIR"
    export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG"
    image=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p')
    apt-get -o APT::Sandbox::User=root download "$image"
    cd "$SHELL_DIR"
    apt-get -o APT::Sandbox::User=root download busybox-static
)

chroot "$root" useradd --create-home --uid 1000 --user-group --groups sudo --shell /bin/bash user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/user"
# sudo would otherwise look the host's name up, and give each command a terminal of its own.
echo 'Defaults !fqdn, !use_pty' >>"$root/etc/sudoers.d/user"
chmod 440 "$root/etc/sudoers.d/user"

# A login shell starts for every command, so its profile prints nothing and starts no program. It also keeps the PATH
# that the caller gave.
cat >"$root/etc/profile" <<'PROFILE'
: "${LANG:=C.UTF-8}"
export LANG
case ":$PATH:" in
    *":$HOME/.local/bin:"*) ;;
    *) PATH="$PATH:$HOME/.local/bin" ;;
esac
if [ -n "${PS1-}" ] && [ -n "${BASH-}" ]; then
    . /etc/bash.bashrc
fi
for script in /etc/profile.d/*.sh; do
    if [ -r "$script" ]; then
        . "$script"
    fi
done
unset script
PROFILE
for home in "$root/root" "$root/home/user"; do
    cat >"$home/.profile" <<'PROFILE'
if [ -n "${BASH-}" ] && [ -f ~/.bashrc ]; then
    . ~/.bashrc
fi
PROFILE
    cat >"$home/.bashrc" <<'PROFILE'
alias ls='ls --color=auto'
PROFILE
    rm -f "$home/.bash_logout"
done
touch "$root/home/user/.sudo_as_admin_successful"
chroot "$root" chown user:user /home/user/.sudo_as_admin_successful

# A sandbox is disposable, so pip may install beside Debian's own packages.
rm -f "$root"/usr/lib/python3*/EXTERNALLY-MANAGED
mkdir -p "$root/code"
find "$root/code" "$root/usr/local" -type d -exec chmod 777 {} +

# These were copied from the host.
rm -f "$root/etc/hostname" "$root/etc/resolv.conf"

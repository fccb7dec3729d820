# Hotbed starts a login shell for every command. This runs the image's own profile in silence, and keeps the PATH that
# the caller gave. /etc/profile.d/00-hotbed.sh puts that back before the other scripts there add to it.
hotbed_path=$PATH
hotbed_profile() {
    if [ -r /etc/profile.image ]; then
        . /etc/profile.image
        return
    fi
    for hotbed_script in /etc/profile.d/*.sh; do
        if [ -r "$hotbed_script" ]; then
            . "$hotbed_script"
        fi
    done
}
case $- in
    *i*) hotbed_profile ;;
    *) hotbed_profile >/dev/null 2>&1 ;;
esac
if [ -n "${hotbed_path-}" ]; then
    case ":$PATH:" in
        *":$hotbed_path:"*) ;;
        *) PATH="$hotbed_path:$PATH" ;;
    esac
fi
unset hotbed_path hotbed_script
unset -f hotbed_profile
if [ -d "$HOME/.local/bin" ]; then
    case ":$PATH:" in
        *":$HOME/.local/bin:"*) ;;
        *) PATH="$PATH:$HOME/.local/bin" ;;
    esac
fi
if [ -z "${LANG-}" ] && { [ -d /usr/lib/locale/C.utf8 ] || [ -d /usr/lib/locale/C.UTF-8 ]; }; then
    export LANG=C.UTF-8
fi

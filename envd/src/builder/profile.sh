# Hotbed starts a login shell for every command. This runs the image's own profile in silence, and keeps the PATH that
# the caller gave. /etc/profile.d/00-hotbed.sh puts that back before the other scripts there add to it.
hotbed_path=$PATH
if [ -r /etc/profile.image ]; then
    case $- in
        *i*) . /etc/profile.image ;;
        *) . /etc/profile.image >/dev/null 2>&1 ;;
    esac
fi
if [ -n "${hotbed_path-}" ]; then
    case ":$PATH:" in
        *":$hotbed_path:"*) ;;
        *) PATH="$hotbed_path:$PATH" ;;
    esac
fi
unset hotbed_path
if [ -d "$HOME/.local/bin" ]; then
    case ":$PATH:" in
        *":$HOME/.local/bin:"*) ;;
        *) PATH="$PATH:$HOME/.local/bin" ;;
    esac
fi
if [ -z "${LANG-}" ] && { [ -d /usr/lib/locale/C.utf8 ] || [ -d /usr/lib/locale/C.UTF-8 ]; }; then
    export LANG=C.UTF-8
fi

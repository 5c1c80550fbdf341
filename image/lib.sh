# shellcheck shell=bash
# What the image scripts share.

image_dir=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=scripts/lib.sh
source "$image_dir/../scripts/lib.sh"
PATH=$PATH:/usr/sbin:/sbin
umask 022

# load_board NAME: sets board, board_dir and what the board's settings define.
load_board() {
  board=$1 board_dir=$image_dir/boards/$1
  [[ -f $board_dir/settings ]] || die "unknown board '$board'; choose from $(cd "$image_dir/boards" && echo *)"
  # shellcheck source=image/boards/x86_64/settings
  source "$board_dir/settings"
}

# need PROGRAM:PACKAGE... or /FILE:PACKAGE...: installs the Debian packages of those missing, or says which to install.
need() {
  local wanted packages=()
  for wanted in "$@"; do
    have "${wanted%%:*}" || [[ $wanted == /* && -e ${wanted%%:*} ]] || packages+=("${wanted#*:}")
  done
  ((${#packages[@]})) || return 0
  if ((EUID != 0)) || ! have apt-get; then die "install these packages first: ${packages[*]}"; fi
  say "installing ${packages[*]}"
  (
    # apt does not wait for another's update.
    lock apt
    apt-get -qq update
    DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends "${packages[@]}"
  ) >&2
}

# shellcheck shell=bash
# What the install scripts share: the cache, and the three places that a package can come from.

cache=${HIBERNAL_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/hibernal}
mkdir -p "$cache/bin" "$cache/packages"

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

# Holds the lock NAME until the script ends, so that two builds never install the same thing at once.
lock() {
  exec 9>"$cache/$1.lock"
  flock 9
}

# from_conda SPEC DIR: installs one conda-forge package. Fails where there is no conda client.
from_conda() {
  local client
  for client in micromamba mamba conda; do
    if have "$client"; then
      say "installing $1 from conda-forge"
      rm -rf "$2"
      "$client" create --yes --quiet --prefix "$2" --override-channels --channel conda-forge "$1" >&2
      return
    fi
  done
  return 1
}

# from_debian SUITE "PACKAGE..." DIR: unpacks packages of any Debian suite, without root and without touching the
# system's apt state. Fails where the system has no Debian mirror.
from_debian() {
  local suite=$1 dir=$3 keyring=/usr/share/keyrings/debian-archive-keyring.gpg packages mirror state status=0
  read -ra packages <<<"$2"
  have apt-get && [[ -r $keyring ]] || return 1
  # shellcheck disable=SC2016 # apt expands the variable
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
  [[ -n $mirror ]] || return 1
  say "unpacking $2 from Debian $suite"
  state=$(mktemp -d)
  mkdir -p "$state/lists/partial"
  echo "deb [signed-by=$keyring] $mirror $suite main" >"$state/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o Dir::State::Status=/dev/null
    -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
  (cd "$state" && "${apt[@]}" update && "${apt[@]}" download "${packages[@]}" && rm -rf "$dir" && mkdir -p "$dir" &&
    printf '%s\0' ./*.deb | xargs -0 -I{} dpkg -x {} "$dir") >&2 ||
    status=$?
  rm -rf "$state"
  return "$status"
}

# from_upstream URL DIR: downloads a release file that scripts/checksums pins. An archive is unpacked.
from_upstream() {
  local url=$1 dir=$2 sum file=$2/${1##*/}
  sum=$(awk -v url="$url" '$2 == url { print $1 }' "${BASH_SOURCE[0]%/*}/checksums")
  [[ -n $sum ]] || die "no checksum is pinned for $url; install the tool yourself into $cache/bin"
  say "downloading $url"
  rm -rf "$dir"
  mkdir -p "$dir"
  curl --fail --silent --show-error --location --retry 3 --output "$file" "$url" || die "cannot download $url"
  if ! sha256sum --check --status <<<"$sum  $file"; then
    rm "$file"
    die "$url does not have the pinned checksum $sum"
  fi
  case $file in
    *.tar.*) tar --extract --no-same-owner --strip-components=1 --file "$file" --directory "$dir" && rm "$file" ;;
    *) chmod +x "$file" ;;
  esac
}

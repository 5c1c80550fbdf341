#!/bin/sh
# Builds the Go ring operator, as a module for Hibernal or as a program for this machine.
set -eu

usage() {
    echo "usage: $0 wasm|native OUT" >&2
    exit 2
}

[ $# -eq 2 ] || usage
case $1 in
wasm) export GOOS=wasip1 GOARCH=wasm ;;
native) ;;
*) usage ;;
esac
case $2 in
/*) out=$2 ;;
*) out=$PWD/$2 ;;
esac

CGO_ENABLED=0 exec go build -C "$(dirname "$0")" -trimpath -buildvcs=false -ldflags='-s -w' -o "$out" ./ring

package main

import (
	"crypto/rand"
	"hash/crc32"
)

// ballast is incompressible memory that shows whether swapping preserves a heap.
type ballast struct {
	bytes    []byte
	checksum uint32
}

func newBallast(mebibytes int) ballast {
	bytes := make([]byte, mebibytes<<20)
	rand.Read(bytes)
	return ballast{bytes: bytes, checksum: crc32.ChecksumIEEE(bytes)}
}

func (b ballast) intact() bool {
	return crc32.ChecksumIEEE(b.bytes) == b.checksum
}

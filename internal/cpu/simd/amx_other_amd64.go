//go:build !purego && !linux

package simd

func mayUseTiles() bool { return false }

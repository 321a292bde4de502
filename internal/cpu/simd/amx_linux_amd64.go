//go:build !purego

package simd

import "golang.org/x/sys/unix"

// mayUseTiles asks Linux to save the tiles' state for this process, without which they fault.
func mayUseTiles() bool {
	const requestPermission, tileData = 0x1023, 18
	_, _, errno := unix.RawSyscall(unix.SYS_ARCH_PRCTL, requestPermission, tileData, 0)
	return errno == 0
}

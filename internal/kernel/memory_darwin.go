package kernel

import "golang.org/x/sys/unix"

// systemMemory allows as much swap as there is memory, since macOS adds swap on demand.
func systemMemory() uint64 {
	ram, err := unix.SysctlUint64("hw.memsize")
	if err != nil {
		return maxBytes
	}
	return 2 * ram
}

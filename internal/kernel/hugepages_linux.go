package kernel

import (
	"syscall"
	"unsafe"
)

const hugePage = 2 << 20

// adviseHugePages asks for huge pages under the aligned middle of a large
// buffer, which spares streaming kernels most of their TLB misses.
func adviseHugePages(b []byte) {
	skip := int(-uintptr(unsafe.Pointer(&b[0])) % hugePage)
	if len(b) < skip+hugePage {
		return
	}
	b = b[skip:]
	_ = syscall.Madvise(b[:len(b)/hugePage*hugePage], syscall.MADV_HUGEPAGE) // only advice
}

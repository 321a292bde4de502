package kernel

import (
	"unsafe"

	"golang.org/x/sys/windows"
)

// systemMemory is the commit limit: memory and page files together.
func systemMemory() uint64 {
	var status struct { // MEMORYSTATUSEX
		length, _     uint32
		_, _          uint64
		totalPageFile uint64
		_             [4]uint64
	}
	status.length = uint32(unsafe.Sizeof(status))
	query := windows.NewLazySystemDLL("kernel32.dll").NewProc("GlobalMemoryStatusEx")
	if ok, _, _ := query.Call(uintptr(unsafe.Pointer(&status))); ok == 0 {
		return maxBytes
	}
	return status.totalPageFile
}

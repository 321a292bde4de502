//go:build !linux && !darwin && !windows

package kernel

func systemMemory() uint64 { return maxBytes }

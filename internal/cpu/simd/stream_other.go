//go:build !amd64 || purego

package simd

// Fence orders the stores of Kernel.Stream before all later ones. Only x86 kernels stream.
func Fence() {}

// StreamingPays reports whether so many workers gain from Kernel.Stream.
func StreamingPays(int) bool { return false }

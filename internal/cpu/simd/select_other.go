//go:build !amd64 || purego

package simd

func accelerated() []ISA { return nil }

// Fence orders the stores of Kernel.Stream before all later ones. No portable kernel streams.
func Fence() {}

// StreamingPays reports whether so many workers gain from Kernel.Stream.
func StreamingPays(int) bool { return false }

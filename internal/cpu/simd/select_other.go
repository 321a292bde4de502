//go:build !amd64 || purego

package simd

func accelerated() []ISA { return nil }

// Fence orders the stores of Kernel.Stream before all later ones. No portable kernel streams.
func Fence() {}

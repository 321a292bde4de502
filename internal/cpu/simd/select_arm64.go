//go:build !purego

package simd

// Every arm64 CPU has NEON.
func accelerated() []ISA { return []ISA{{"neon", &neonFloat32, &neonFloat64, &neonCodecs}} }

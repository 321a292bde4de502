//go:build !purego

package simd

import "golang.org/x/sys/cpu"

func accelerated() []ISA {
	x := cpu.X86
	if !x.HasAVX2 || !x.HasFMA {
		return nil
	}
	sets := []ISA{{"avx2", &avx2Float32, &avx2Float64}}
	if x.HasAVX512F && x.HasAVX512DQ && x.HasAVX512VL && x.HasAVX512BW && x.HasBMI2 {
		sets = append(sets, ISA{"avx512", &avx512Float32, &avx512Float64})
	}
	return sets
}

// Fence orders the stores of Kernel.Stream before all later ones.
func Fence()

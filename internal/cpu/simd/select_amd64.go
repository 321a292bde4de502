//go:build !purego

package simd

import "golang.org/x/sys/cpu"

func accelerated() []ISA {
	x := cpu.X86
	if !x.HasAVX2 || !x.HasFMA { // every CPU with both has F16C
		return nil
	}
	sets := []ISA{{"avx2", &avx2Float32, &avx2Float64, &avx2Codecs}}
	if x.HasAVX512F && x.HasAVX512DQ && x.HasAVX512VL && x.HasAVX512BW && x.HasBMI2 {
		crowded := avx2Float32.GEMM
		crowded.Depth = avx512Float32.GEMM.Depth // the slabs decide a product's bits
		avx512Float32.GEMM.Crowded = &crowded
		if x.HasAVX512BF16 && !x.HasAMXBF16 { // the cores that have AMX do no more with these than with float32
			avx512Float32.GEMM.Pairs = &avx512Pairs
		}
		sets = append(sets, ISA{"avx512", &avx512Float32, &avx512Float64, &avx512Codecs})
		if x.HasAMXBF16 && x.HasAMXTile && mayUseTiles() {
			sets = append(sets, ISA{"amx", withAMX(avx512Float32), &avx512Float64, &avx512Codecs})
		}
	}
	return sets
}

// Fence orders the stores of Kernel.Stream before all later ones.
func Fence()

// StreamingPays reports whether so many workers gain from Kernel.Stream. A Skylake or
// Cascade Lake server core streams at two thirds of the speed at which it writes
// prefetched lines, so there it pays only once the cores fill the memory bus.
func StreamingPays(workers int) bool {
	return workers > 8 || !cpu.X86.HasAVX512F || cpu.X86.HasAVX512VBMI
}

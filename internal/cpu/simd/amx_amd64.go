//go:build !purego

package simd

// tileProduct gives the assembler the offsets of the fields, which it has for no generic type.
type tileProduct Product[float32]

//go:noescape
func amxTiles(p *tileProduct)

// withAMX is a set for AVX-512 that multiplies bfloat16 in tiles.
func withAMX(set Set[float32]) *Set[float32] {
	pairs := avx512Pairs
	pairs.Tiles = func(p *Product[float32]) { amxTiles((*tileProduct)(p)) }
	set.GEMM.Pairs = &pairs
	return &set
}

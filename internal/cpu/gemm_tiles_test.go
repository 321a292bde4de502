package cpu

import (
	"math"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
)

// emulatedTiles is the best instruction set, with Go in the place of AMX, so that any CPU tests the code around that.
func emulatedTiles() simd.ISA {
	const width, lanes = 64, 16
	available := simd.Available()
	isa := available[len(available)-1]
	set := *isa.Float32
	set.GEMM.Pairs = &simd.GEMM[float32]{
		Width: width, Strip: lanes, Lanes: lanes, Depth: 512, Tiles: emulateTiles,
		Interleave: func(p *simd.Pack[float32]) {
			src := unsafe.Slice((*uint16)(address(p.Src)), (2*p.Depth-1)*p.Stride+p.Panels*lanes)
			for i := range p.Depth {
				for j := range p.Panels * lanes {
					p.Dst[i*p.Pitch+j] = math.Float32frombits(uint32(src[2*i*p.Stride+j]) | uint32(src[(2*i+1)*p.Stride+j])<<16)
				}
			}
		},
		Plain: simd.Reader[float32]{Step: 8, PackStrip: func(p *simd.Pack[float32]) {
			for i := range p.Depth {
				for j := range lanes {
					p.Dst[i*p.Pitch+j] = p.Src[j*p.Stride+i]
				}
			}
		}},
	}
	isa.Name, isa.Float32 = "emulated tiles", &set
	return isa
}

func emulateTiles(p *simd.Product[float32]) {
	halves := func(pair float32) (float64, float64) {
		bits := math.Float32bits(pair)
		return float64(math.Float32frombits(bits << 16)), float64(math.Float32frombits(bits &^ 0xffff))
	}
	for i := range simd.TileSide {
		for j := range p.Panels * simd.TileSide {
			sum, column := p.Init[:cap(p.Init)][i*p.InitRow+j], p.B[j/64*64*p.Depth+j%64:]
			for first := 0; first < p.Depth; first += simd.TileSide / 2 {
				var dot float64
				for k := first; k < first+simd.TileSide/2; k++ {
					a0, a1 := halves(p.A[i*p.ARow+k])
					b0, b1 := halves(column[k*p.BRow])
					dot += a0*b0 + a1*b1
				}
				sum += float32(dot)
			}
			p.C[i*p.CRow+j] = sum
		}
	}
}

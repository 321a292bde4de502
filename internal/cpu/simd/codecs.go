package simd

import (
	"unsafe"

	"github.com/x448/float16"

	"github.com/fusegrad/fusegrad/internal/bfloat"
)

// Convert is Rows × Cols elements as float32, and in a storage format. The two
// do not overlap. Strides count elements.
type Convert struct {
	Wide                                 []float32
	Stored                               []byte
	Rows, Cols, WideStride, StoredStride int
	Ahead                                int // bytes past Stored to prefetch
}

// Codec converts one format: Load fills Wide, and Store fills Stored. Both round to nearest even.
type Codec struct{ Load, Store func(*Convert) }

// Codecs is every conversion for one instruction set. Uint8 only loads.
type Codecs struct {
	Shortest                                   int // the fewest Cols that they take
	Float16, BFloat16, Float32, Float64, Uint8 Codec
}

// PortableCodecs take rows of any length.
var PortableCodecs = Codecs{
	Shortest: 1,
	Float16:  portableCodec(float16.Float16.Float32, float16.Fromfloat32),
	BFloat16: portableCodec(bfloat.BFloat16.Float32, bfloat.From),
	Float32:  plainCodec[float32](),
	Float64:  plainCodec[float64](),
	Uint8:    Codec{Load: plainCodec[uint8]().Load},
}

func eachRow[E any](c *Convert, visit func(wide []float32, stored []E)) {
	stored := unsafe.Slice((*E)(unsafe.Pointer(&c.Stored[0])), len(c.Stored)/int(unsafe.Sizeof(*new(E))))
	for r := range c.Rows {
		visit(c.Wide[r*c.WideStride:][:c.Cols], stored[r*c.StoredStride:][:c.Cols])
	}
}

func portableCodec[E any](widen func(E) float32, narrow func(float32) E) Codec {
	return codecOfRows(func(wide []float32, stored []E) {
		for i, v := range stored {
			wide[i] = widen(v)
		}
	}, func(wide []float32, stored []E) {
		for i, v := range wide {
			stored[i] = narrow(v)
		}
	})
}

func plainCodec[E float32 | float64 | uint8]() Codec {
	return codecOfRows(func(wide []float32, stored []E) {
		for i, v := range stored {
			wide[i] = float32(v)
		}
	}, func(wide []float32, stored []E) {
		for i, v := range wide {
			stored[i] = E(v)
		}
	})
}

func codecOfRows[E any](load, store func(wide []float32, stored []E)) Codec {
	return Codec{func(c *Convert) { eachRow(c, load) }, func(c *Convert) { eachRow(c, store) }}
}

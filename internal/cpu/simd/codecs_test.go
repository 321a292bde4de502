//go:build unix

package simd

import (
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func sameNumbers(a, b []float32) bool {
	return slices.EqualFunc(a, b, func(x, y float32) bool { return math.Float32bits(x) == math.Float32bits(y) || x != x && y != y })
}

// The bits are random, so that every kind of number comes up.
func TestEveryCodecAtEveryLengthAndAlignment(t *testing.T) {
	sizes := map[string]int{"Float16": 2, "BFloat16": 2, "Float32": 4, "Float64": 8, "Uint8": 1}
	wideRegion, storedRegion := newGuarded(t, 8<<10), newGuarded(t, 8<<10)
	random := rand.NewChaCha8([32]byte{})
	for _, isa := range Available()[1:] {
		for name, size := range sizes {
			codec := reflect.ValueOf(*isa.Codecs).FieldByName(name).Interface().(Codec)
			scalar := reflect.ValueOf(PortableCodecs).FieldByName(name).Interface().(Codec)
			for cols := isa.Codecs.Shortest; cols <= 150; cols++ {
				before := Convert{Rows: 1 + cols%3, Cols: cols, WideStride: cols + 1, StoredStride: cols + 3, Ahead: 64}
				before.Stored = make([]byte, ((before.Rows-1)*before.StoredStride+cols)*size)
				_, _ = random.Read(before.Stored)
				for range (before.Rows-1)*before.WideStride + cols {
					before.Wide = append(before.Wide, math.Float32frombits(uint32(random.Uint64())))
				}
				for i, convert := range []func(*Convert){codec.Load, codec.Store} {
					if convert == nil {
						continue
					}
					want := before
					want.Wide, want.Stored = slices.Clone(before.Wide), slices.Clone(before.Stored)
					[]func(*Convert){scalar.Load, scalar.Store}[i](&want)
					for _, p := range placements() {
						got := before
						got.Wide, got.Stored = place(wideRegion, p, before.Wide), place(storedRegion, placement{p.atEnd, p.gap * size}, before.Stored)
						convert(&got)
						require.True(t, sameNumbers(want.Wide, got.Wide) && slices.Equal(want.Stored, got.Stored), "%s %s, routine %d, %d columns", isa.Name, name, i, cols)
					}
				}
			}
		}
	}
}

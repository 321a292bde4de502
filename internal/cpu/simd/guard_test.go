//go:build unix

package simd

import (
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// guarded is memory between two pages that fault when touched.
type guarded []byte

func newGuarded(t *testing.T, bytes int) guarded {
	t.Helper()
	page := os.Getpagesize()
	bytes = (bytes + page - 1) / page * page
	all, err := unix.Mmap(-1, 0, bytes+2*page, unix.PROT_NONE, unix.MAP_ANON|unix.MAP_PRIVATE)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(all)) })
	require.NoError(t, unix.Mprotect(all[page:page+bytes], unix.PROT_READ|unix.PROT_WRITE))
	return all[page : page+bytes]
}

// placement is where an operand lies: so many elements after the first guard, or before the second.
type placement struct {
	atEnd bool
	gap   int
}

// placements has both guards, and every alignment within the widest vector.
func placements() []placement {
	all := []placement{{atEnd: true}}
	for gap := range 16 {
		all = append(all, placement{gap: gap})
	}
	return all
}

// place copies values into g.
func place[E any](g guarded, p placement, values []E) []E {
	all := unsafe.Slice((*E)(unsafe.Pointer(&g[0])), len(g)/int(unsafe.Sizeof(values[0])))
	start := p.gap
	if p.atEnd {
		start = len(all) - len(values) - p.gap
	}
	placed := all[start : start+len(values) : start+len(values)]
	copy(placed, values)
	return placed
}

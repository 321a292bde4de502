package program

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func TestASpliceOfAnyLengthKeepsTheOrderAndTheUses(t *testing.T) {
	chain := func(from, to *Value, length int) (p Program) {
		for range length - 1 {
			next := &Value{Type: kernel.Float32}
			p, from = append(p, viewOf(from, View{}, next)), next
		}
		return append(p, viewOf(from, View{}, to))
	}
	for length := 1; length < 3*room; length++ {
		p := chain(&Value{Type: kernel.Float32, Role: Input}, &Value{Type: kernel.Float32, Role: Result}, 3)
		e := withRoom(p)
		from, to := p[1].Reads[0], p[1].Writes[0]
		require.False(t, e.splice(map[int]Program{room: chain(to, to, length)}), "a cycle")
		longer := chain(from, to, length)
		require.True(t, e.splice(map[int]Program{room: append(longer[1:length:length], longer[0])}))
		require.Same(t, to, e.Program[e.writer[to]].Writes[0])
		require.Same(t, to, e.Program[e.lastRead(to)].Reads[0])

		got := e.finished()
		require.Len(t, got, length+2)
		for i := 1; i < len(got); i++ {
			require.Same(t, got[i-1].Writes[0], got[i].Reads[0])
		}
	}
}

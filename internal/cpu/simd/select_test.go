package simd

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheEnvironmentCapsTheInstructionSet(t *testing.T) {
	available := Available()
	for _, isa := range available {
		got, err := bestUpTo(isa.Name)
		require.NoError(t, err)
		require.Equal(t, isa.Name, got.Name)
	}
	for _, limit := range []string{"", "AMX"} {
		got, err := bestUpTo(limit)
		require.NoError(t, err)
		require.Equal(t, available[len(available)-1].Name, got.Name)
	}
	_, err := bestUpTo("sse")
	require.EqualError(t, err, `FUSEGRAD_CPU is "sse"; want one of portable, neon, avx2, avx512, amx`)
}

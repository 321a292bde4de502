package cuda

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestALocalRankWrapsAroundTheVisibleGPUs(t *testing.T) {
	require.Equal(t, 3, visibleIndex(3, 1), "without a launcher, a wrong index stays wrong")
	for _, variable := range []string{"SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"} {
		t.Run(variable, func(t *testing.T) {
			t.Setenv(variable, "3")
			for count, want := range map[int]int{0: 3, 1: 0, 2: 1, 8: 3} {
				require.Equal(t, want, visibleIndex(3, count), "of %d GPUs", count)
			}
			require.Equal(t, 2, visibleIndex(2, 1), "an index that is not the local rank")
		})
	}
}

func TestEveryLocalRankOpensAGPU(t *testing.T) {
	if Count() == 0 {
		t.Skip("skipping a GPU test")
	}
	t.Setenv("SLURM_LOCALID", "99")
	d, err := Open(99)
	require.NoError(t, err)
	require.NoError(t, d.Close())
}

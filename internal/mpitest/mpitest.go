// Package mpitest runs a test binary under the real mpirun.
package mpitest

import (
	"context"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Launch runs this test again on some ranks, and returns their output and how the job ended.
// env has settings of the form NAME=value, and args more flags for the test binary.
func Launch(t *testing.T, ranks int, limit time.Duration, env []string, args ...string) (string, error) {
	t.Helper()
	launcher, err := exec.LookPath("mpirun")
	if err != nil {
		t.Skip("skipping a test that needs Open MPI: install it with `apt-get install openmpi-bin` or `conda install -c conda-forge openmpi`")
	}
	self, err := os.Executable()
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	defer cancel()
	job := exec.CommandContext(ctx, launcher, append([]string{
		"--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", strconv.Itoa(ranks), self, "-test.run", "^" + t.Name() + "$",
	}, args...)...)
	// Shared memory alone, and ranks that yield while they wait, since there may be fewer cores than ranks.
	job.Env = append(append(os.Environ(), "GOMAXPROCS=1", "OMPI_MCA_mpi_yield_when_idle=1", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self,vader"), env...)
	job.Cancel, job.WaitDelay = func() error { return job.Process.Signal(syscall.SIGTERM) }, 10*time.Second
	output, err := job.CombinedOutput()
	require.NoError(t, ctx.Err(), "the job hung:\n%s", output)
	return string(output), err
}

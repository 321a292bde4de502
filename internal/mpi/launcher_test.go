package mpi

import (
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/mpitest"
)

func TestAWorldMustHoldAllThatTheLauncherStarted(t *testing.T) {
	const srun = "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 "
	for _, c := range []struct {
		name, env string
		launched  bool
		size      int
		message   string
	}{
		{"no launcher", "", false, 1, ""},
		{"a batch script", "SLURM_NTASKS=4 SLURM_PROCID=0", false, 1, ""},
		{"srun of one task in a larger job", srun + "SLURM_STEP_NUM_TASKS=1", false, 1, ""},
		{"srun without PMIx", srun, false, 1, "srun started 4 tasks, but MPI cannot reach the others"},
		{"tasks that are meant to run alone", srun + "PMIX_RANK=0 FUSEGRAD_MPI=none", false, 1, ""},
		{"srun with PMIx", srun + "PMIX_RANK=0", true, 4, ""},
		{"srun with a PMIx that the library cannot use", srun + "PMIX_RANK=0", true, 1, "srun started 4 tasks"},
		{"mpirun, whose daemons srun started", srun + "OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", true, 1, ""},
		{"the mpirun of MPICH", "PMI_RANK=0 PMI_SIZE=2", true, 1, "the launcher started 2 processes, and the MPI library sees 1"},
		{"a launcher that gives only the rank", "PMIX_RANK=2", true, 1, "as rank 2, and the MPI library sees a world of 1"},
	} {
		t.Run(c.name, func(t *testing.T) {
			for _, setting := range strings.Fields(c.env) {
				name, value, _ := strings.Cut(setting, "=")
				t.Setenv(name, value)
			}
			require.Equal(t, c.launched, Launched())
			if c.message == "" {
				require.NoError(t, CheckWorld(c.size))
			} else {
				require.ErrorContains(t, CheckWorld(c.size), c.message)
			}
		})
	}
}

// asRank runs test in a process that mpirun started, between Init and Finalize.
func asRank(t *testing.T, test func()) {
	t.Helper()
	if !Launched() {
		output, err := mpitest.Launch(t, 1, time.Minute, nil, "-test.v")
		require.NoError(t, err, output)
		if strings.Contains(output, "--- SKIP") {
			t.Skip(output)
		}
		return
	}
	_, err := Init()
	require.NoError(t, err)
	defer func() { require.NoError(t, Finalize()) }()
	test()
}

func TestEveryCallComesFromTheThreadThatStartedMPI(t *testing.T) {
	asRank(t, func() {
		lib, err := load()
		require.NoError(t, err)
		query, isMain := &dynlib.Func{Name: "MPI_Query_thread"}, &dynlib.Func{Name: "MPI_Is_thread_main"}
		require.NoError(t, lib.Bind(query, isMain))
		runtime.LockOSThread()
		var level, main int32
		require.NoError(t, call(query, uintptr(unsafe.Pointer(&level))))
		require.NoError(t, call(isMain, uintptr(unsafe.Pointer(&main))))
		require.Equal(t, [2]int32{threadFunneled, 1}, [2]int32{level, main})
	})
}

func TestUCXLeavesGoItsSignals(t *testing.T) {
	asRank(t, func() {
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		if _, err := dynlib.Open("libucs.so.0"); err != nil { // as Open MPI does where it finds a network for it
			t.Skip("skipping a test that needs UCX:", err)
		}
		var none *int
		require.Panics(t, func() { *none = 1 })
		self, err := os.FindProcess(os.Getpid())
		require.NoError(t, err)
		require.NoError(t, self.Signal(syscall.SIGHUP))
		select {
		case <-hangups:
		case <-time.After(20 * time.Second):
			t.Error("SIGHUP did not arrive")
		}
	})
}

//go:build linux && (amd64 || arm64)

package cuda

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/dynlib/dynlibtest"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

const statusCaptureInvalidated = 901

// replayFake is a replay on a fake driver.
type replayFake struct {
	*Device
	driver *fakeDriver
	replay kernel.Replay
}

func newReplayFake(t *testing.T, work func(d *Device) error) replayFake {
	d, f := openFake(t, h100)
	for _, function := range []*dynlib.Func{cuStreamBeginCapture, cuStreamEndCapture, cuGraphLaunch, cuGraphExecDestroy, cuLaunchKernel} {
		f.on(function, succeed)
	}
	dynlibtest.Replace(t, cuGraphInstantiate, func(executable *uintptr) int { *executable = 1; return 0 })
	return replayFake{d, f, d.NewReplay(func() error { return work(d) })}
}

// run returns the driver's calls.
func (r replayFake) run(t *testing.T) string {
	t.Helper()
	require.NoError(t, r.Use(r.replay.Run))
	return r.driver.takeCalls("Capture|Graph|Launch")
}

func fill(d *Device) error { return d.Run("fill", kernel.Fill{Dst: someFloats}) }

const (
	direct   = "cuLaunchKernel"
	captured = "cuStreamBeginCapture_v2 cuLaunchKernel cuStreamEndCapture"
	replayed = "cuGraphLaunch"
)

func TestWorkIsCapturedOnceItIsWarm(t *testing.T) {
	r := newReplayFake(t, fill)
	require.Equal(t, direct, r.run(t))
	require.Equal(t, captured+" "+replayed, r.run(t))
	require.Equal(t, replayed, r.run(t))

	_, err := r.workspace(1 << 20)
	require.NoError(t, err)
	require.Equal(t, "cuGraphExecDestroy "+captured+" "+replayed, r.run(t), "the workspace has moved")

	defer r.Pretend(8)()
	require.Equal(t, "cuGraphExecDestroy "+direct, r.run(t), "other kernels may have to be loaded")
}

func TestARunGoesOnIfItCannotBeCaptured(t *testing.T) {
	r := newReplayFake(t, fill)
	r.driver.on(cuStreamEndCapture, func() int { return statusCaptureInvalidated })
	r.run(t)
	require.Equal(t, captured+" "+direct, r.run(t))
	require.Equal(t, direct, r.run(t))

	waits := newReplayFake(t, func(d *Device) error {
		if err := fill(d); err != nil {
			return err
		}
		return d.Sync()
	})
	waits.run(t)
	require.Equal(t, captured+" "+direct, waits.run(t))
}

func TestACaptureWaitsForATimeWhenTheContextIsIdle(t *testing.T) {
	r := newReplayFake(t, fill)
	r.run(t)
	other, err := open(0)
	require.NoError(t, err)
	require.NoError(t, other.Use(func() error {
		require.Equal(t, direct, r.run(t))
		return nil
	}))
	require.Equal(t, captured+" "+replayed, r.run(t))
}

func TestAGraphsFaultsKeepTheirNumbers(t *testing.T) {
	var number int64
	r := newReplayFake(t, func(d *Device) error {
		_, number = d.faults.expectIndex("captured", "id", 3)
		return nil
	})
	for range 3 {
		r.faults.expectIndex("between", "label", 5)
		r.run(t)
		*r.faults.record = fault{call: number, row: 1, value: 7}
		require.EqualError(t, r.Sync(), "captured: id 7 in row 1 is outside [0, 3)")
	}
	require.NoError(t, r.replay.Close())
	require.Empty(t, r.faults.captured)
}

func TestSmallCopiesDoNotWait(t *testing.T) {
	d, f := openFake(t, h100)
	pinned := kernel.NewHost(kernel.Uint8, stagingBytes)
	dynlibtest.Replace(t, cuMemHostAlloc, func(address **byte) int { *address = (*byte)(pinned.Host); return 0 })
	dynlibtest.Replace(t, cuMemcpyDtoHAsync, func(to *float32) int { *to = 5; return 0 })
	f.on(cuMemcpyHtoD, succeed)
	f.on(cuMemcpyHtoDAsync, succeed)

	host := kernel.NewHost(kernel.Uint8, stagingBytes*2/5)
	onDevice := kernel.Buffer{Type: kernel.Uint8, Len: host.Len, Device: 1 << 40}
	for range 2 {
		for range 3 {
			require.NoError(t, d.Upload(onDevice, host))
		}
		arrived := kernel.NewHost(kernel.Float32, someFloats.Len)
		require.NoError(t, d.DownloadLater(arrived, someFloats))
		require.Equal(t, "cuMemcpyHtoDAsync_v2 cuMemcpyHtoDAsync_v2 cuMemcpyHtoD_v2", f.takeCalls("Memcpy|Synchronize"))
		require.NoError(t, d.Sync())
		require.Equal(t, "cuStreamSynchronize", f.takeCalls("Memcpy|Synchronize"))
		require.Equal(t, 5.0, arrived.Float(0))
	}

	d.SetHostCopies([]kernel.HostCopy{{Of: onDevice, Host: host}})
	require.NoError(t, d.Download(kernel.NewHost(kernel.Uint8, host.Len), onDevice))
	require.Empty(t, f.takeCalls("Memcpy"))
}

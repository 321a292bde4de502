//go:build linux && (amd64 || arm64)

package cuda

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/dynlib/dynlibtest"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

var someFloats = kernel.Buffer{Type: kernel.Float32, Len: 4, Device: 1 << 30}

// linkFake has two communicators, and a collective under way on the first. The stream stays busy
// for three queries. If the peer dies, the second communicator then fails, and the stream stays busy.
func linkFake(t *testing.T, peerDies bool) (*Device, *fakeDriver, kernel.Link) {
	t.Helper()
	d, f := openFake(t, h100)
	for _, function := range ncclFuncs {
		f.on(function, succeed)
	}
	var comms uintptr
	dynlibtest.Replace(t, ncclCommInit, func(comm *uintptr) int { comms++; *comm = comms; return 0 })
	queries := 0
	f.on(cuStreamQuery, func() int {
		queries++
		return int(flag(queries < 3 || peerDies)) * statusNotReady
	})
	dynlibtest.Replace(t, ncclAsyncError, func(comm uintptr, status *int32) int {
		*status = int32(flag(peerDies && queries >= 3 && comm == 2)) * ncclRemoteError
		return 0
	})
	first, err := d.Join(kernel.LinkID{}, 0, 2)
	require.NoError(t, err)
	_, err = d.Join(kernel.LinkID{}, 0, 2)
	require.NoError(t, err)
	require.NoError(t, first.AllReduce(someFloats, false))
	f.takeCalls("")
	return d, f, first
}

const (
	waitsAndEnds = "nccl|Synchronize|Memcpy|MemFree|Release"
	abortsBoth   = "ncclGroupStart ncclCommAbort ncclCommAbort ncclGroupEnd"
)

func TestLinksEndByFinalizeAndDestroy(t *testing.T) {
	d, f, _ := linkFake(t, false)
	require.NoError(t, d.Close())
	require.Equal(t, "cuStreamQuery cuStreamQuery cuStreamQuery cuStreamSynchronize cuMemFreeHost "+
		"ncclCommFinalize ncclCommDestroy ncclCommFinalize ncclCommDestroy cuDevicePrimaryCtxRelease_v2", f.takeCalls("Query|"+waitsAndEnds))
	require.NoError(t, d.LinkErr())
}

func TestADeadPeerAbortsTheLinksBeforeAnyWait(t *testing.T) {
	const message = "another rank has died"
	for name, wait := range map[string]func(d *Device) error{
		"Sync":     (*Device).Sync,
		"Download": func(d *Device) error { return d.Download(kernel.NewHost(kernel.Float32, 4), someFloats) },
		"Close":    (*Device).Close,
		"Free": func(d *Device) error {
			require.NoError(t, d.Free(someFloats))
			return d.LinkErr()
		},
	} {
		t.Run(name, func(t *testing.T) {
			d, f, link := linkFake(t, true)
			require.ErrorContains(t, wait(d), message)
			require.Regexp(t, "^"+abortsBoth+`( cu\w+)*$`, f.takeCalls(waitsAndEnds))
			// The failure stays, and the communicators are not touched again.
			for _, err := range []error{link.AllReduce(someFloats, false), d.Sync(), d.LinkErr()} {
				require.ErrorContains(t, err, message)
			}
			require.Error(t, d.Close())
			require.Empty(t, f.takeCalls("nccl"))
		})
	}
}

func TestAFaultOfThisRankAbortsTheLinks(t *testing.T) {
	d, f, link := linkFake(t, false)
	f.on(ncclAllGather, func() int { return 2 })
	require.ErrorContains(t, link.AllGather(someFloats, someFloats), "ncclAllGather: NCCL status 2")
	require.Equal(t, "ncclAllGather "+abortsBoth, f.takeCalls(waitsAndEnds))
	require.Error(t, d.Sync())

	d, f, _ = linkFake(t, false)
	f.on(cuStreamQuery, func() int { return 700 })
	require.ErrorContains(t, d.Sync(), "CUDA error 700")
	require.Equal(t, abortsBoth, f.takeCalls(waitsAndEnds))
}

func TestCloseDoesNotWaitLongForAPeerThatStaysOpen(t *testing.T) {
	defer func(actual time.Duration) { closePatience = actual }(closePatience)
	closePatience = time.Millisecond
	d, f, _ := linkFake(t, false)
	peerCloses, released := make(chan struct{}), make(chan struct{})
	f.on(ncclCommDestroy, func() int { <-peerCloses; return 0 })
	f.on(cuContextRelease, func() int { close(released); return 0 })
	require.NoError(t, d.Close())
	require.Empty(t, f.takeCalls("Release"), "NCCL still needs the context")
	close(peerCloses)
	<-released
}

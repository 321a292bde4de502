//go:build linux && (amd64 || arm64)

package cuda

import (
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/fusegrad/fusegrad/internal/dynlib"
	"github.com/fusegrad/fusegrad/internal/dynlib/dynlibtest"
)

const statusInvalidValue = 1

// card is a row of the table of compute capabilities in the CUDA programming guide.
type card struct{ major, minor, kibPerSM, kibPerBlock int }

var (
	v100    = card{7, 0, 96, 96}
	t4      = card{7, 5, 64, 64}
	a100    = card{8, 0, 164, 163}
	rtx3090 = card{8, 6, 100, 99}
	h100    = card{9, 0, 228, 227}
	rtx5090 = card{12, 0, 100, 99}
)

// fakeDriver runs no kernel. It lists what is called, and enforces the limits of shared memory.
type fakeDriver struct {
	t *testing.T

	mu       sync.Mutex
	calls    []string
	launched []string // as source:kernel
	kernels  []fakeKernel
}

type fakeKernel struct {
	name            string
	static, dynamic int
}

// on answers calls of f with a status, and lists them.
func (f *fakeDriver) on(function *dynlib.Func, status func() int) {
	dynlibtest.Replace(f.t, function, func() int {
		f.mu.Lock()
		f.calls = append(f.calls, function.Name)
		f.mu.Unlock()
		return status()
	})
}

// takeCalls returns the calls since the last time that match a pattern.
func (f *fakeDriver) takeCalls(pattern string) string {
	f.mu.Lock()
	defer f.mu.Unlock()
	matching := regexp.MustCompile(`\w*(`+pattern+`)\w*`).FindAllString(strings.Join(f.calls, " "), -1)
	f.calls = nil
	return strings.Join(matching, " ")
}

func succeed() int { return 0 }

var sharedArray = regexp.MustCompile(`(?m)^\s*\.shared \.align \d+ \.b8 \S+\[(\d+)\]`)

func openFake(t *testing.T, c card) (*Device, *fakeDriver) {
	t.Helper()
	f := &fakeDriver{t: t}
	for _, function := range []*dynlib.Func{
		cuInit, cuGetErrorString, cuDeviceGet, cuDeviceGetName, cuDeviceGetUUID, cuContextRelease, cuContextSetCurrent, cuStreamCreate,
		cuStreamDestroy, cuStreamSynchronize, cuStreamQuery, cuMemFree, cuMemFreeHost, cuMemcpyDtoH, cuModuleUnload, cuTensorMapEncode,
	} {
		f.on(function, succeed)
	}
	record := new(fault)
	dynlibtest.Replace(t, cuMemHostAlloc, func(address **fault) int { *address = record; return 0 })
	dynlibtest.Replace(t, cuMemAlloc, func(address *uint64) int { *address = 1 << 40; return 0 })
	dynlibtest.Replace(t, cuContextRetain, func(context *uintptr) int { *context = 1; return 0 })
	dynlibtest.Replace(t, cuDeviceGetAttr, func(value *int32, which int) int {
		*value = int32(map[int]int{
			attrMultiprocessors: 80, attrComputeMajor: c.major, attrComputeMinor: c.minor,
			attrSharedPerSM: c.kibPerSM << 10, attrSharedPerBlock: c.kibPerBlock << 10,
		}[which])
		return 0
	})
	var loaded string
	dynlibtest.Replace(t, cuModuleLoadData, func(_ uintptr, text *byte) int { loaded = goString(text); return 0 })
	dynlibtest.Replace(t, cuModuleGetFunction, func(handle *int, _ uintptr, name *byte) int {
		k := fakeKernel{name: goString(name)}
		_, body, found := strings.Cut(loaded, ".entry "+k.name+"(")
		assert.True(t, found, k.name)
		for _, array := range sharedArray.FindAllStringSubmatch(body, -1) {
			bytes, err := strconv.Atoi(array[1])
			assert.NoError(t, err)
			k.static += bytes
		}
		*handle, f.kernels = len(f.kernels), append(f.kernels, k)
		return 0
	})
	dynlibtest.Replace(t, cuFuncSetAttribute, func(handle, _, bytes int) int {
		f.kernels[handle].dynamic = bytes
		return int(flag(f.kernels[handle].static+bytes > c.kibPerBlock<<10)) * statusInvalidValue
	})
	d, err := open(0)
	require.NoError(t, err)
	dynlibtest.Replace(t, cuLaunchKernel, func(handle, _, _, _, _, _, _, shared int) int {
		for k, h := range d.functions {
			if int(h) == handle {
				f.launched = append(f.launched, k.source+":"+k.name)
			}
		}
		return int(flag(shared > f.kernels[handle].dynamic)) * statusInvalidValue
	})
	return d, f
}

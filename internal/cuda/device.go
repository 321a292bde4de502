// Package cuda is the NVIDIA back end. It reaches the driver and cuBLAS at run
// time, and launches the kernels of ./kernels from embedded PTX.
package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Device is one GPU, with one stream. It implements kernel.Device.
type Device struct {
	Name string
	limits

	mu              sync.Mutex
	handle          int32
	context, stream uintptr
	allocations     map[uint64]int // sizes in bytes
	modules         []uintptr
	functions       map[kernelName]uintptr
	launchArgs      launchArgs
	work, scratch   kernel.Buffer
	blas            *cublas
	faults          faults
	links           links
	transfers       transfers
	graphs          graphs
	adamWTensors    []adamWTensor // kept, so that a step allocates nothing
	uuid            [16]byte

	warnOfTMA        sync.Once
	pretendedRefusal error
}

// limits are the properties of the card that launches are planned by.
type limits struct {
	multiprocessors             int
	computeMajor, computeMinor  int
	sharedPerSM, sharedPerBlock int
}

const oldestComputeMajor = 7

// Count is the number of GPUs.
func Count() (int, error) {
	var count int32
	err := loadDriver()
	if err == nil {
		err = call(cuDeviceGetCount, uintptr(unsafe.Pointer(&count)))
	}
	return int(count), err
}

// Open opens the GPU of the given index.
func Open(index int) (*Device, error) {
	count, err := Count()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= count {
		return nil, fmt.Errorf("%w: index %d is outside [0, %d)", ErrNoDevice, index, count)
	}
	return open(index)
}

func open(index int) (*Device, error) {
	d := &Device{allocations: map[uint64]int{}, functions: map[kernelName]uintptr{}}
	if err := d.describe(index); err != nil {
		return nil, err
	}
	d.graphs.open(index)
	if err := call(cuContextRetain, uintptr(unsafe.Pointer(&d.context)), uintptr(d.handle)); err != nil {
		return nil, err
	}
	err := d.Use(func() error {
		// A blocking stream, so that the plain copies are ordered with it.
		if err := call(cuStreamCreate, uintptr(unsafe.Pointer(&d.stream)), 0); err != nil {
			return err
		}
		return d.faults.open()
	})
	if err != nil {
		return nil, errors.Join(err, call(cuContextRelease, uintptr(d.handle)))
	}
	return d, nil
}

func (d *Device) describe(index int) error {
	name := new([256]byte)
	err := errors.Join(
		call(cuDeviceGet, uintptr(unsafe.Pointer(&d.handle)), uintptr(index)),
		call(cuDeviceGetName, uintptr(unsafe.Pointer(name)), uintptr(len(name)-1), uintptr(d.handle)),
		call(cuDeviceGetUUID, uintptr(unsafe.Pointer(&d.uuid)), uintptr(d.handle)),
	)
	attribute := func(which uintptr) int {
		var v int32
		err = errors.Join(err, call(cuDeviceGetAttr, uintptr(unsafe.Pointer(&v)), which, uintptr(d.handle)))
		return int(v)
	}
	d.Name = goString(&name[0])
	d.limits = limits{
		multiprocessors: attribute(attrMultiprocessors), computeMajor: attribute(attrComputeMajor), computeMinor: attribute(attrComputeMinor),
		sharedPerSM: attribute(attrSharedPerSM), sharedPerBlock: attribute(attrSharedPerBlock),
	}
	if major := d.computeMajor; err == nil && major < oldestComputeMajor {
		return fmt.Errorf("%w: %s has compute capability %d; want %d or later", ErrNoDevice, d.Name, major, oldestComputeMajor)
	}
	return err
}

// Use implements kernel.Device. A CUDA context belongs to a thread, so f is held to one.
func (d *Device) Use(f func() error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.context == 0 {
		return kernel.ErrClosed
	}
	d.graphs.contextLock.RLock()
	defer d.graphs.contextLock.RUnlock()
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := call(cuContextSetCurrent, d.context); err != nil {
		return err
	}
	return f()
}

// Close frees all that was allocated on the device.
func (d *Device) Close() error {
	return d.Use(func() error {
		errs := []error{d.links.await(d.stream), call(cuStreamSynchronize, d.stream), d.blas.close(), d.faults.close(), d.transfers.close()}
		for address := range d.allocations {
			errs = append(errs, call(cuMemFree, uintptr(address)))
		}
		for _, module := range d.modules {
			errs = append(errs, call(cuModuleUnload, module))
		}
		errs = append(errs, d.links.close(d.context, func() error {
			return errors.Join(call(cuStreamDestroy, d.stream), call(cuContextRelease, uintptr(d.handle)))
		}))
		d.context, d.allocations = 0, nil
		return errors.Join(errs...)
	})
}

// Alloc implements kernel.Device.
func (d *Device) Alloc(t kernel.Type, n int) (kernel.Buffer, error) {
	if d.graphs.capturing {
		return kernel.Buffer{}, errNotCapturable
	}
	var address uint64
	err := call(cuMemAlloc, uintptr(unsafe.Pointer(&address)), uintptr(n*t.Size()))
	if failure := (driverError{}); errors.As(err, &failure) && failure.status == statusOutOfMemory {
		var free, total uint64
		err = errors.Join(call(cuMemGetInfo, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total))),
			fmt.Errorf("out of memory on %s: %s wanted, %s free of %s", d.Name, size(uint64(n*t.Size())), size(free), size(total)))
	}
	if err != nil {
		return kernel.Buffer{}, err
	}
	d.allocations[address] = n * t.Size()
	return kernel.Buffer{Type: t, Len: n, Device: address}, nil
}

// workspace returns memory that is the caller's until the next kernel call.
func (d *Device) workspace(bytes int) (kernel.Buffer, error) { return d.grow(&d.work, bytes) }

// cutWorkspace is workspace for several parts. It calls layOut twice, and the parts of the second call have addresses.
func (d *Device) cutWorkspace(layOut func(*kernel.Scratch)) error { return d.cut(&d.work, layOut) }

// cutScratch is cutWorkspace for memory that must outlast other kernel calls. Those must not borrow any more.
func (d *Device) cutScratch(layOut func(*kernel.Scratch)) error { return d.cut(&d.scratch, layOut) }

func (d *Device) cut(b *kernel.Buffer, layOut func(*kernel.Scratch)) error {
	memory, err := d.grow(b, max(kernel.ScratchBytes(layOut), 1))
	if err == nil {
		layOut(&kernel.Scratch{Memory: memory})
	}
	return err
}

// WithScratch implements kernel.Executor.
func (d *Device) WithScratch(bytes int, use func(kernel.Buffer) error) error {
	scratch, err := d.grow(&d.scratch, bytes)
	if err != nil {
		return err
	}
	return use(scratch)
}

func (d *Device) grow(b *kernel.Buffer, bytes int) (_ kernel.Buffer, err error) {
	if b.Len >= bytes {
		return b.Slice(0, bytes), nil
	}
	if d.graphs.capturing {
		return kernel.Buffer{}, errNotCapturable
	}
	d.graphs.moves++
	if b.Present() {
		if err := d.Free(*b); err != nil {
			return kernel.Buffer{}, err
		}
	}
	*b, err = d.Alloc(kernel.Uint8, bytes)
	return *b, err
}

// Allocated is the number of bytes that Alloc has given out and Free has not taken back.
func (d *Device) Allocated() (bytes int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, n := range d.allocations {
		bytes += n
	}
	return bytes
}

func size(bytes uint64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }

// Free implements kernel.Device. The driver waits for the work that is under way.
func (d *Device) Free(b kernel.Buffer) error {
	_ = d.links.await(d.stream) // the memory is freed all the same, and Sync reports the failure
	delete(d.allocations, b.Device)
	return call(cuMemFree, uintptr(b.Device))
}

// Run implements kernel.Backend.
func (d *Device) Run(op string, c kernel.Call) error {
	switch c := c.(type) {
	case kernel.Sequence:
		return c.RunOn(d, op)
	case kernel.Invalid:
		return c.Err
	case kernel.SoftMax:
		return d.softMax(c)
	case kernel.SoftMaxGrad:
		return d.softMaxGrad(c)
	case kernel.MaskedSoftMax:
		return d.maskedSoftMax(c)
	case kernel.MaskedSoftMaxGrad:
		return d.maskedSoftMaxGrad(c)
	case kernel.Rebase:
		return d.rebase(c)
	case kernel.Stats:
		return d.stats(c.Lines, c.X, c.Max, c.Sum, kernel.Buffer{})
	case kernel.StatsGrad:
		return d.statsGrad(c)
	case kernel.LogSumExp:
		return d.stats(c.Lines, c.X, c.Max, c.Sum, c.Y)
	case kernel.LogSumExpGrad:
		return d.logSumExpGrad(c)
	case kernel.Reduce:
		return d.reduce(c)
	case kernel.CrossEntropy:
		return d.crossEntropy(op, c)
	case kernel.CrossEntropyGrad:
		return d.crossEntropyGrad(c)
	case kernel.Divergence:
		return d.divergence(c)
	case kernel.MatMul:
		return d.matMul(c)
	case kernel.SegmentMatMul:
		return d.segmentMatMul(op, c)
	case kernel.SegmentWeightGrad:
		return d.segmentWeightGrad(op, c)
	case kernel.Attention:
		return d.attention(kernel.AttentionGrad{Attention: c})
	case kernel.AttentionGrad:
		return d.attention(c)
	case kernel.Norm:
		return d.norm(c)
	case kernel.NormGrad:
		return d.normGrad(c)
	case kernel.Rotate:
		return d.rotate(c)
	case kernel.Dropout:
		return d.mapElements("dropout", mapArgs{draws: drawsOf(c)}, c.Y, c.X)
	case kernel.SumSquares:
		return d.sumSquares(c)
	case kernel.Route:
		return d.route(c)
	case kernel.Procedure:
		return c.Run(d, op)
	case kernel.Axpby:
		return d.mapElements("axpby", mapArgs{value: c.A, otherValue: c.B}, c.Out, c.X, c.Y)
	case kernel.Scatter:
		return d.scatter(c)
	case kernel.Gather:
		return d.gather(op, c)
	case kernel.GatherGrad:
		return d.gatherGrad(c)
	case kernel.Copy:
		return d.copy(c)
	case kernel.StridedCopy:
		return d.stridedCopy(c)
	case kernel.Fill:
		return d.mapElements("fill", mapArgs{value: c.Value}, c.Dst)
	case kernel.Cast:
		return d.cast(c)
	case kernel.Rescale:
		return d.mapElements("rescale", mapArgs{value: c.Factor, flag: c.NonFinite.Device}, c.X, c.X)
	case kernel.Map:
		return d.runMap(c)
	case kernel.MapAndSum:
		return d.mapAndSum(c)
	case *kernel.AdamWStep:
		return d.adamWStep(c)
	case kernel.GatedExperts:
		return d.gatedExperts(op, c)
	case kernel.GatedExpertsGrad:
		return d.gatedExpertsGrad(op, c)
	case kernel.ExpertLoad:
		return d.expertLoad(c)
	case kernel.MeanWeights:
		return d.meanWeights(c)
	case kernel.Predictions:
		return d.predictions(c)
	case kernel.PredictedClasses:
		return d.predictedClasses(c)
	case kernel.SparseMax:
		return d.sparseMax(c)
	case kernel.SparseMaxGrad:
		return d.sparseMaxGrad(c)
	case kernel.DivergenceShards:
		return d.divergenceShards(c)
	case kernel.DocumentSpans:
		return d.documentSpans(op, c)
	case kernel.DocumentPositions:
		return d.documentPositions(c)
	case kernel.RotaryAngles:
		return d.rotaryAngles(op, c)
	case kernel.CachedAttention:
		return d.cachedAttention(op, c)
	case kernel.Sample:
		return d.sample(op, c)
	case kernel.Project:
		return d.project(op, c)
	default:
		return kernel.Unsupported(c)
	}
}

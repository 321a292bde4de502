package cuda

import (
	"unsafe"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

var (
	cuMemcpyHtoDAsync = driverFunc("cuMemcpyHtoDAsync_v2")
	cuMemcpyDtoHAsync = driverFunc("cuMemcpyDtoHAsync_v2")
)

const stagingBytes = 8 << 20

// transfers lets copies to and from the host go without a wait. The driver does that only for
// pinned memory, so they pass through some. It is handed out in order, and all free again after a Sync.
type transfers struct {
	staging    unsafe.Pointer
	unpinnable bool // the system has refused the memory
	used       int
	arriving   []arrival
	hostCopies []kernel.HostCopy
}

// arrival is a download that is under way.
type arrival struct{ host, staged kernel.Buffer }

// take returns pinned memory, or an absent buffer if there is not enough.
func (t *transfers) take(bytes int) kernel.Buffer {
	if t.staging == nil && !t.unpinnable {
		t.unpinnable = call(cuMemHostAlloc, uintptr(unsafe.Pointer(&t.staging)), stagingBytes, 0) != nil
	}
	if t.unpinnable || t.used+bytes > stagingBytes {
		return kernel.Buffer{}
	}
	b := kernel.Buffer{Type: kernel.Uint8, Len: bytes, Host: unsafe.Add(t.staging, t.used)}
	t.used += kernel.RoundUp(bytes, kernel.Alignment)
	return b
}

// finish is for when the stream is idle.
func (t *transfers) finish() {
	for _, a := range t.arriving {
		copyBytes(a.host, a.staged)
	}
	t.used = 0
}

func (t *transfers) forgetArrivals() {
	clear(t.arriving)
	t.arriving = t.arriving[:0]
}

func (t *transfers) close() error {
	if t.staging == nil || t.unpinnable {
		return nil
	}
	return call(cuMemFreeHost, uintptr(t.staging))
}

func copyBytes(dst, src kernel.Buffer) { copy(kernel.Elements[byte](dst), kernel.Elements[byte](src)) }

// Upload implements kernel.Device.
func (d *Device) Upload(dst, host kernel.Buffer) error {
	if d.graphs.capturing {
		return errNotCapturable
	}
	staged := d.transfers.take(dst.Bytes())
	if !staged.Present() {
		return call(cuMemcpyHtoD, uintptr(dst.Device), uintptr(host.Host), uintptr(dst.Bytes()))
	}
	copyBytes(staged, host)
	return call(cuMemcpyHtoDAsync, uintptr(dst.Device), uintptr(staged.Host), uintptr(dst.Bytes()), d.stream)
}

// Download implements kernel.Device.
func (d *Device) Download(host, src kernel.Buffer) error {
	if d.graphs.capturing {
		return errNotCapturable
	}
	for _, c := range d.transfers.hostCopies {
		if c.Of == src {
			copyBytes(host, c.Host)
			return nil
		}
	}
	if err := d.links.await(d.stream); err != nil {
		return err
	}
	return call(cuMemcpyDtoH, uintptr(host.Host), uintptr(src.Device), uintptr(src.Bytes()))
}

// SetHostCopies implements kernel.Queue.
func (d *Device) SetHostCopies(copies []kernel.HostCopy) { d.transfers.hostCopies = copies }

// DownloadLater implements kernel.Queue.
func (d *Device) DownloadLater(host, src kernel.Buffer) error {
	if d.graphs.capturing {
		return errNotCapturable
	}
	staged := d.transfers.take(src.Bytes())
	if !staged.Present() {
		return d.Download(host, src)
	}
	d.transfers.arriving = append(d.transfers.arriving, arrival{host, staged})
	return call(cuMemcpyDtoHAsync, uintptr(staged.Host), uintptr(src.Device), uintptr(src.Bytes()), d.stream)
}

// Sync implements kernel.Device.
func (d *Device) Sync() error {
	if d.graphs.capturing {
		return errNotCapturable
	}
	defer d.transfers.forgetArrivals()
	if err := d.links.await(d.stream); err != nil {
		return err
	}
	if err := call(cuStreamSynchronize, d.stream); err != nil {
		return err
	}
	d.transfers.finish()
	return d.faults.take()
}

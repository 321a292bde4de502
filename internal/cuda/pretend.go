package cuda

import "errors"

// These let tests run the paths of other cards and drivers. Each holds until restore is called.

// Pretend makes d choose the kernels of an older card.
func (d *Device) Pretend(computeMajor int) (restore func()) {
	actual := d.computeMajor
	d.computeMajor = min(computeMajor, actual)
	return func() { d.computeMajor = actual }
}

// PretendShared gives a block at most so many bytes of shared memory.
// The kernels are loaded anew, so that the driver holds them to it.
func (d *Device) PretendShared(bytes int) (restore func()) {
	perBlock, perSM, functions := d.sharedPerBlock, d.sharedPerSM, d.functions
	less := max(perBlock-bytes, 0)
	d.sharedPerBlock, d.sharedPerSM, d.functions = perBlock-less, perSM-less, map[kernelName]uintptr{}
	return func() { d.sharedPerBlock, d.sharedPerSM, d.functions = perBlock, perSM, functions }
}

// PretendNoTMA makes every TMA descriptor count as refused.
func (d *Device) PretendNoTMA() (restore func()) {
	d.pretendedRefusal = errors.New("a test pretends so")
	return func() { d.pretendedRefusal = nil }
}

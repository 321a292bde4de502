package cuda

import "unsafe"

var cuOccupancyMaxActiveClusters = driverFunc("cuOccupancyMaxActiveClusters")

// largestCluster is 1 on any card but those that kernels built on cluster.cuh have been run on.
func (l limits) largestCluster() int {
	if l.computeMajor != 9 {
		return 1
	}
	return mostInCluster
}

// inClusters is a CUlaunchAttribute, whose value is three sizes of 32 bits.
func inClusters(blocks int) [9]uint64 {
	const clusterDimension = 4
	return [9]uint64{clusterDimension, uint64(blocks) | 1<<32, 1}
}

// residentBlocks is how many blocks run at once, if each fills an SM. A cluster lies within one group of SMs, so some may be left over.
func (d *Device) residentBlocks(k kernelName, g grid) (int, error) {
	if g.cluster == 0 {
		return d.multiprocessors, nil
	}
	f, err := d.function(k, g.mayShare)
	if err != nil {
		return 0, err
	}
	g.blocks = g.cluster
	var clusters int32
	err = call(cuOccupancyMaxActiveClusters, uintptr(unsafe.Pointer(&clusters)), f, uintptr(unsafe.Pointer(d.newLaunchConfig(inClusters(g.cluster), g))))
	return min(max(int(clusters), 1), d.multiprocessors/g.cluster) * g.cluster, err
}

package machine

import (
	"errors"
	"slices"
	"time"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Timing is what one instruction took in a run.
type Timing struct {
	Op    string
	Nodes []string
	Time  time.Duration
	Bytes int
	Flops float64
	Share float64
}

// Profile is RunAll, with each instruction timed. Then it measures the hardware's limits, to give each one's share of them.
func (m *Machine) Profile() (timings []Timing, err error) {
	err = m.run(func() error {
		var tasks []kernel.Task
		for _, s := range m.steps {
			tasks = append(tasks, s.run)
		}
		times, err := m.device.time(tasks)
		if err != nil {
			return err
		}
		timings, err = m.rate(times)
		return err
	})
	return timings, err
}

func (m *Machine) rate(times []time.Duration) (timings []Timing, err error) {
	bandwidth, err := m.device.bandwidth()
	peaks := map[kernel.Type]float64{}
	for i := 0; err == nil && i < len(m.steps); i++ {
		s := m.steps[i]
		flops, factors := s.Flops()
		least := float64(s.Traffic()) / bandwidth
		if flops > 0 && peaks[factors] == 0 {
			peaks[factors], err = m.device.peak(factors)
		}
		if flops > 0 {
			least = max(least, flops/peaks[factors])
		}
		timings = append(timings, Timing{
			Op: s.Op.String(), Nodes: slices.Clone(s.Nodes), Time: times[i], Bytes: s.Traffic(), Flops: flops,
			Share: least / max(times[i], time.Nanosecond).Seconds(),
		})
	}
	return timings, err
}

// time runs tasks in order, and gives what each took.
func (d *Device) time(tasks []kernel.Task) (times []time.Duration, err error) {
	if clock, ok := d.Device.(kernel.Clock); ok {
		return clock.TimeEach(tasks)
	}
	for _, task := range tasks {
		start := time.Now()
		if err := task(); err != nil {
			return nil, err
		}
		times = append(times, time.Since(start))
	}
	return times, nil
}

// bandwidth is the bytes that a large copy reads and writes in a second.
func (d *Device) bandwidth() (float64, error) {
	const elements = 1 << 25
	seconds, err := d.fastest(kernel.Float32, 2, elements, func(b []kernel.Buffer) kernel.Call { return kernel.Copy{Src: b[0], Dst: b[1]} })
	return float64(2*elements*kernel.Float32.Size()) / seconds, err
}

// peak is the flops that a large product does in a second.
func (d *Device) peak(t kernel.Type) (float64, error) {
	side := 4096
	if _, isGPU := d.Device.(kernel.Clock); !isGPU {
		side = 768
	}
	product := kernel.MatMul{Batch: 1, M: side, N: side, K: side, TransB: true}
	seconds, err := d.fastest(t, 3, side*side, func(b []kernel.Buffer) kernel.Call {
		product.A, product.B, product.C = b[0], b[1], b[2]
		return product
	})
	flops, _ := kernel.Flops(product)
	return flops / seconds, err
}

// fastest is the least time of a call on some new buffers, over a few tries.
func (d *Device) fastest(t kernel.Type, count, length int, callOn func([]kernel.Buffer) kernel.Call) (seconds float64, err error) {
	const name, tries = "the profile's yardstick", 4
	var buffers []kernel.Buffer
	defer func() {
		for _, b := range buffers {
			err = errors.Join(err, d.Free(b))
		}
	}()
	for range count {
		b, err := d.Alloc(t, length)
		if err != nil {
			return 0, err
		}
		buffers = append(buffers, b)
		if err := d.Run(name, kernel.Fill{Dst: b, Value: 0.1}); err != nil {
			return 0, err
		}
	}
	call := callOn(buffers)
	times, err := d.time(slices.Repeat([]kernel.Task{func() error { return d.Run(name, call) }}, tries))
	if err != nil {
		return 0, err
	}
	return slices.Min(times).Seconds(), nil
}

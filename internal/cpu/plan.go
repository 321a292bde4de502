package cpu

import (
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// The thresholds come from `go run ./bench -plans`.
const (
	// onlineBytes is the size of a row, as it is computed, from which a pass over it misses the cache.
	onlineBytes = 1 << 20
	// acrossLength is the longest row that is faster transposed, among at least acrossRows.
	acrossLength, acrossRows = 8, 64
	splitLength              = 4 * grain
)

// plan is how a kernel goes over the lines of a kernel.Problem.
// Only split depends on the number of workers, and it changes no result.
type plan struct {
	columns    bool // the lines lie across the vectors
	transposed bool // and to get there, rows are transposed
	resident   bool // a group is read once, into scratch memory
	online     bool
	split      bool // each pass over a row is shared among the workers
}

func planFor(s kernel.Problem) (p plan) {
	auto := s.Force == kernel.Auto
	if s.Inner > 1 {
		return plan{columns: true, online: !s.Offline && s.Length*min(s.Inner, maxLines)*s.Type.Size() >= 2*onlineBytes}
	}
	if s.Force == kernel.Across || auto && s.Allows(kernel.Across) && s.Length <= acrossLength && s.Outer >= acrossRows {
		return plan{columns: true, transposed: true, resident: s.Length <= chunk}
	}
	long := s.Length*s.Type.Compute().Size() >= onlineBytes
	p.online = s.Force == kernel.Online || (auto || s.Force == kernel.Split) && long && !s.Offline
	p.split = s.Force == kernel.Split || auto && s.Length >= splitLength && parallel.Workers() > 1 && s.Outer < 2*parallel.Workers()
	p.resident = s.Force == kernel.OnePass || auto && !long && !p.split && s.Masked
	return p
}

// PlanFor names the plan that a problem takes.
func PlanFor(s kernel.Problem) kernel.Plan {
	switch p := planFor(s); {
	case p.columns:
		return kernel.Across
	case p.split:
		return kernel.Split
	case p.online:
		return kernel.Online
	case p.resident:
		return kernel.OnePass
	default:
		return kernel.ThreePass
	}
}

package program

import (
	"fmt"
	"math"
	"slices"
)

// Recompute makes p's intermediate values fit a limit, by dropping some after their first use and
// computing them again for a later one. balance is the flops that take as long as moving a byte.
//
// It tries a fixed ladder of budgets, so the least that its error names does fit.
func Recompute(p Program, limit int, balance float64) (Program, error) {
	arena := Plan(p)
	least := arena.Intermediate()
	if least <= limit {
		return p, nil
	}
	const ratio, rungs = 0.9, 60
	var ladder []int
	for rung := 1; rung <= rungs; rung++ {
		ladder = append(ladder, int(float64(least)*math.Pow(ratio, float64(rung))))
	}
	// An arena is seldom much below its budget, so the rungs well above the limit come last.
	likely := max(slices.IndexFunc(ladder, func(budget int) bool { return float64(budget)*ratio <= float64(limit) }), 0)
	costs := costsOf(p, balance)
	for _, budgets := range [][]int{ladder[likely:], ladder[:likely]} {
		for _, budget := range budgets {
			candidate, ok := simulate(p, costs, arena.Fixed+budget)
			if !ok {
				continue
			}
			needed := Plan(candidate).Intermediate()
			if needed <= limit {
				return candidate, nil
			}
			least = min(least, needed)
		}
	}
	return nil, fmt.Errorf("the memory limit is %d bytes, and even with recomputation the graph needs %d", limit, least)
}

// costsOf estimates each instruction's time, in that of moving a byte.
func costsOf(p Program, balance float64) []float64 {
	costs := make([]float64, len(p))
	for i, in := range p {
		flops, _ := in.Flops()
		costs[i] = max(float64(in.Traffic()), flops/balance)
	}
	return costs
}

// simulation runs a program on paper under a budget, as in "Dynamic Tensor Rematerialization" (Kirisame
// and others, 2021). Unlike theirs it knows when each value is next needed, and evicts by that.
type simulation struct {
	from, to Program
	uses
	costs         []float64
	budget, inUse int
	now           int
	// versions has the latest copy of each value of from that has been written.
	versions map[*Value]*Value
	resident []*Value // the temporaries that could be evicted and are not, oldest first
	absent   map[*Value]bool
	locks    map[*Value]int
}

// mostRepeats bounds how many times longer a program may become.
const mostRepeats = 6

// simulate fails if it would take too much recomputation.
func simulate(p Program, costs []float64, budget int) (Program, bool) {
	s := simulation{from: p, uses: usesOf(p), costs: costs, budget: budget, versions: map[*Value]*Value{}, absent: map[*Value]bool{}, locks: map[*Value]int{}}
	for v := range s.readers {
		if _, written := s.writer[v]; !written && !v.External {
			s.inUse += v.Bytes()
		}
	}
	for s.now = range p {
		if !s.run(s.now) {
			return nil, false
		}
		s.release(p[s.now])
	}
	return DropDeadCode(s.to), true
}

// run appends instruction i, after whatever brings its reads back.
func (s *simulation) run(i int) bool {
	if len(s.to) > mostRepeats*len(s.from) {
		return false
	}
	in := s.from[i]
	s.lock(in.Reads, 1)
	defer s.lock(in.Reads, -1)
	for _, v := range in.Reads {
		if s.absent[v] && !s.run(s.writer[v]) {
			return false
		}
	}
	s.makeRoom(bytesOf(in.Writes))
	in = in.renamed(func(v *Value) *Value {
		if version := s.versions[v]; version != nil && !slices.Contains(s.from[i].Writes, v) {
			return version
		}
		return v
	})
	for j, v := range in.Writes {
		again := s.versions[v] != nil
		if again {
			in.Writes[j] = &Value{Name: v.Name, Type: v.Type, Shape: v.Shape}
		}
		if again && !s.absent[v] {
			continue
		}
		s.versions[v] = in.Writes[j]
		delete(s.absent, v)
		s.inUse += v.Bytes()
		if s.repeatable(v) {
			s.resident = append(s.resident, v)
		}
	}
	s.to = append(s.to, in)
	return true
}

func (s *simulation) lock(values []*Value, change int) {
	for _, v := range values {
		s.locks[v] += change
	}
}

// repeatable reports whether v is a temporary that can be computed again.
func (s *simulation) repeatable(v *Value) bool {
	writer, written := s.writer[v]
	return written && v.Role == Temporary && !s.from[writer].Ordered
}

// release frees what has had its last use. What cannot be computed again is only counted as free:
// if something does need it later, it lives that long, and the arena shows the cost.
func (s *simulation) release(last Instruction) {
	for _, v := range distinct(slices.Concat(last.Reads, last.Writes)) {
		if v.Role == Temporary && !s.repeatable(v) && s.lastRead(v) <= s.now {
			s.inUse -= v.Bytes()
		}
	}
	for _, v := range slices.Clone(s.resident) {
		if s.lastRead(v) <= s.now {
			s.evict(v)
		}
	}
}

func (s *simulation) evict(v *Value) {
	s.resident = slices.DeleteFunc(s.resident, func(other *Value) bool { return other == v })
	s.absent[v] = true
	s.inUse -= v.Bytes()
}

// makeRoom evicts the values that cost least for the bytes and the time that they free.
func (s *simulation) makeRoom(bytes int) {
	for s.inUse+bytes > s.budget {
		var victim *Value
		lowest := math.Inf(1)
		for _, v := range s.resident {
			if s.locks[v] > 0 {
				continue
			}
			next := s.nextRead(v)
			freed := float64(v.Bytes()) * float64(next-s.now+1)
			if score := s.evictionCost(v, next, lowest*freed) / freed; score < lowest {
				victim, lowest = v, score
			}
		}
		if victim == nil {
			return
		}
		s.evict(victim)
	}
}

// nextRead is the position of v's next reader, or the end of the program.
func (s *simulation) nextRead(v *Value) int {
	readers := s.readers[v]
	if at, _ := slices.BinarySearch(readers, s.now); at < len(readers) {
		return readers[at]
	}
	return len(s.from)
}

// evictionCost is that of computing v again at some position, with whatever will be gone by then, and that of
// the evicted values whose chains would grow by as much. It stops counting once it has passed enough.
func (s *simulation) evictionCost(v *Value, at int, enough float64) (cost float64) {
	counted := map[int]bool{}
	var ancestors, descendants func(v *Value)
	ancestors = func(v *Value) {
		writer := s.writer[v]
		if counted[writer] || cost >= enough {
			return
		}
		counted[writer] = true
		cost += s.costs[writer]
		for _, read := range s.from[writer].Reads {
			if s.absent[read] || s.repeatable(read) && s.lastRead(read) < at && at < len(s.from) {
				ancestors(read)
			}
		}
	}
	descendants = func(v *Value) {
		for _, reader := range s.readers[v] {
			if reader >= s.now || counted[reader] || cost >= enough {
				continue
			}
			counted[reader] = true
			if slices.ContainsFunc(s.from[reader].Writes, func(w *Value) bool { return s.absent[w] && s.lastRead(w) >= s.now }) {
				cost += s.costs[reader]
			}
			for _, write := range s.from[reader].Writes {
				if s.absent[write] {
					descendants(write)
				}
			}
		}
	}
	ancestors(v)
	descendants(v)
	return cost
}

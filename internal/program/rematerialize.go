package program

import (
	"math"
	"slices"
)

// dataflow is a program in the form that a simulation needs: linked by pointers, with its costs worked out.
type dataflow struct {
	program Program
	steps   []flowStep
	values  map[*Value]*flowValue
}

type flowStep struct {
	reads, writes []*flowValue
	cost          float64 // its time, in that of moving a byte
	visit         int     // the last search that counted it
}

type flowValue struct {
	*Value
	bytes      int
	writer     int // or −1
	readers    []int
	lastRead   int
	repeatable bool // it is a temporary that can be computed again
	state
}

// state is what a simulation knows of a value.
type state struct {
	version *Value // the latest copy that has been written
	absent  bool   // it has been written, and dropped
	locks   int
}

func newDataflow(p Program, balance float64) dataflow {
	u, f := usesOf(p), dataflow{program: p, values: map[*Value]*flowValue{}}
	link := func(values []*Value) (linked []*flowValue) {
		for _, v := range distinct(values) {
			if f.values[v] == nil {
				f.values[v] = &flowValue{Value: v, bytes: v.Bytes(), writer: -1, readers: u.readers[v], lastRead: u.lastRead(v)}
			}
			linked = append(linked, f.values[v])
		}
		return linked
	}
	for i, in := range p {
		flops, _ := in.Flops()
		step := flowStep{reads: link(in.Reads), writes: link(in.Writes), cost: max(float64(in.Traffic()), flops/balance)}
		for _, v := range step.writes {
			v.writer, v.repeatable = i, v.Role == Temporary && !in.Ordered
		}
		f.steps = append(f.steps, step)
	}
	return f
}

// simulation runs a program on paper under a budget, as in "Dynamic Tensor Rematerialization" (Kirisame
// and others, 2021). Unlike theirs it knows when each value is next needed, and evicts by that.
type simulation struct {
	dataflow
	to            Program
	budget, inUse int
	now           int
	resident      []*flowValue // the repeatable values that are in memory, oldest first
	search        evictionSearch
}

// mostGrowth bounds how many times longer a program may become.
const mostGrowth = 3

// rematerialize returns the program that keeps near a budget, or nil if that takes too much recomputation.
func (f dataflow) rematerialize(budget int) Program {
	s := simulation{dataflow: f, budget: budget}
	for _, v := range f.values {
		v.state = state{}
		if v.writer < 0 && !v.External {
			s.inUse += v.bytes
		}
	}
	for i := range f.steps {
		f.steps[i].visit = 0
	}
	for s.now = range f.steps {
		if !s.run(s.now) {
			return nil
		}
		s.release()
	}
	return DropDeadCode(s.to)
}

// run appends instruction i, after whatever brings its reads back.
func (s *simulation) run(i int) bool {
	if len(s.to) > mostGrowth*len(s.steps) {
		return false
	}
	step := s.steps[i]
	lock(step.reads, 1)
	defer lock(step.reads, -1)
	for _, v := range step.reads {
		if v.absent && !s.run(v.writer) {
			return false
		}
	}
	s.makeRoom(bytesOf(s.program[i].Writes))
	s.to = append(s.to, s.program[i].renamed(func(v *Value) *Value {
		switch linked := s.values[v]; {
		case linked == nil || linked.writer < 0:
			return v
		case linked.writer == i:
			return s.write(linked)
		default:
			return linked.version
		}
	}))
	return true
}

func lock(values []*flowValue, change int) {
	for _, v := range values {
		v.locks += change
	}
}

// write returns the copy of v that an instruction is to write. If v is in memory already, nothing will read that.
func (s *simulation) write(v *flowValue) *Value {
	written := v.Value
	if v.version != nil {
		written = &Value{Name: v.Name, Type: v.Type, Shape: v.Shape}
	}
	if v.version == nil || v.absent {
		v.version, v.absent = written, false
		s.inUse += v.bytes
		if v.repeatable {
			s.resident = append(s.resident, v)
		}
	}
	return written
}

// release frees what has had its last use. What cannot be computed again is only counted as free:
// if something does need it later, it lives that long, and the arena shows the cost.
func (s *simulation) release() {
	for _, v := range slices.Concat(s.steps[s.now].reads, s.steps[s.now].writes) {
		if v.Role == Temporary && !v.repeatable && v.lastRead <= s.now {
			s.inUse -= v.bytes
		}
	}
	s.evict(func(v *flowValue) bool { return v.lastRead <= s.now })
}

func (s *simulation) evict(chosen func(*flowValue) bool) {
	s.resident = slices.DeleteFunc(s.resident, func(v *flowValue) bool {
		v.absent = chosen(v)
		if v.absent {
			s.inUse -= v.bytes
		}
		return v.absent
	})
}

// makeRoom evicts the values that cost least for the bytes and the time that they free.
func (s *simulation) makeRoom(bytes int) {
	for s.inUse+bytes > s.budget {
		var victim *flowValue
		lowest := math.Inf(1)
		for _, v := range s.resident {
			if v.locks > 0 {
				continue
			}
			next := s.nextRead(v)
			freed := float64(v.bytes) * float64(next-s.now+1)
			if score := s.evictionCost(v, next, lowest*freed) / freed; score < lowest {
				victim, lowest = v, score
			}
		}
		if victim == nil {
			return
		}
		s.evict(func(v *flowValue) bool { return v == victim })
	}
}

// nextRead is the position of v's next reader, or the end of the program.
func (s *simulation) nextRead(v *flowValue) int {
	if at, _ := slices.BinarySearch(v.readers, s.now); at < len(v.readers) {
		return v.readers[at]
	}
	return len(s.steps)
}

// evictionSearch adds up the cost of evicting a value that is next read at some position.
type evictionSearch struct {
	number, nextRead, visits int
	cost, enough             float64
}

// evictionCost is that of computing v again, with whatever will be gone by then, and that of the evicted
// values whose chains would grow by as much. It stops counting once it has passed enough.
func (s *simulation) evictionCost(v *flowValue, nextRead int, enough float64) float64 {
	s.search = evictionSearch{number: s.search.number + 1, nextRead: nextRead, enough: enough}
	s.countAncestors(v)
	s.countDescendants(v)
	return s.search.cost
}

// visit reports whether the search should go on to a step.
func (s *simulation) visit(step *flowStep) bool {
	const mostVisits = 256 // or a deep model under a tight budget would take minutes to plan
	if step.visit == s.search.number || s.search.cost >= s.search.enough || s.search.visits == mostVisits {
		return false
	}
	step.visit = s.search.number
	s.search.visits++
	return true
}

func (s *simulation) countAncestors(v *flowValue) {
	step := &s.steps[v.writer]
	if !s.visit(step) {
		return
	}
	s.search.cost += step.cost
	for _, read := range step.reads {
		diesFirst := read.repeatable && read.lastRead < s.search.nextRead && s.search.nextRead < len(s.steps)
		if read.absent || diesFirst {
			s.countAncestors(read)
		}
	}
}

func (s *simulation) countDescendants(v *flowValue) {
	for _, reader := range v.readers {
		step := &s.steps[reader]
		if reader >= s.now || !s.visit(step) {
			continue
		}
		for _, write := range step.writes {
			if write.absent && write.lastRead >= s.now {
				s.search.cost += step.cost / float64(len(step.writes))
			}
			if write.absent {
				s.countDescendants(write)
			}
		}
	}
}

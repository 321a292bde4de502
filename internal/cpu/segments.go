package cpu

import (
	"cmp"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// segment is a run of rows that is not empty.
type segment struct{ start, rows, weight int }

// schedule is the scratch memory of one segment GEMM.
type schedule struct {
	segments []segment
	jobs     []job
	work     int // of all the jobs
}

var schedules parallel.FreeList[schedule]

// job is one product, or for a weight's gradient a sum of them, cut into tasks.
type job struct {
	segments      []segment
	firstTask     int
	height, width int
}

func (s *schedule) read(c kernel.Segments) error {
	s.segments, s.jobs, s.work = s.segments[:0], s.jobs[:0], 0
	var from int64
	if c.Offsets {
		from = c.Bounds.Index(0)
	}
	to := from
	var badIndex error
	for i := range c.Count() {
		length, weight := c.Bounds.Index(i), int64(i)
		if c.Offsets {
			length = c.Bounds.Index(i+1) - length
		}
		if c.Indices.Present() {
			weight = c.Indices.Index(i)
		}
		if length < 0 || length > int64(c.Rows) {
			return c.LengthError(int64(i), length)
		}
		if badIndex == nil && (weight < 0 || weight >= int64(c.Weights)) {
			badIndex = c.WeightError(int64(i), weight)
		}
		if length > 0 {
			s.segments = append(s.segments, segment{int(to), int(length), int(weight)})
		}
		to += length
	}
	if badIndex == nil && (from != 0 || to != int64(c.Rows)) {
		return c.CoverError(from, to)
	}
	return badIndex
}

// add cuts a job for as many workers as its share of all the work calls for, and returns the tasks so far.
func (s *schedule) add(tasks int, segments []segment, product kernel.MatMul, share float64, cut func(kernel.MatMul, int) (int, int)) int {
	const sharesPerWorker = 4
	workers := min(int(math.Ceil(share*sharesPerWorker*float64(parallel.Workers()))), parallel.Workers())
	height, width := cut(product, workers)
	s.jobs = append(s.jobs, job{segments, tasks, height, width})
	s.work += work(product)
	return tasks + kernel.CeilDiv(product.M, height)*kernel.CeilDiv(product.N, width)
}

// tasksPerRange leaves each worker several ranges, since the tasks are uneven.
func (s *schedule) tasksPerRange(tasks int) int {
	const shares = 4
	return tasksPerRange(tasks, s.work, kernel.CeilDiv(tasks, shares*parallel.Workers()))
}

// find returns a task's job, and the corner of its block.
func (s *schedule) find(task, columns int) (j job, row, column int) {
	at, _ := slices.BinarySearchFunc(s.jobs, task+1, func(j job, task int) int { return cmp.Compare(j.firstTask, task) })
	j = s.jobs[at-1]
	across := kernel.CeilDiv(columns, j.width)
	return j, (task - j.firstTask) / across * j.height, (task - j.firstTask) % across * j.width
}

// cutProducts makes a job of each segment's share of some rows, and returns the number of tasks.
func (s *schedule) cutProducts(rows int, product kernel.MatMul, cut func(kernel.MatMul, int) (int, int)) (tasks int) {
	for i, run := range s.segments {
		product.Batch, product.M = 1, run.rows
		tasks = s.add(tasks, s.segments[i:i+1], product, max(float64(run.rows)/float64(rows), 1/float64(len(s.segments))), cut)
	}
	return tasks
}

func (e engine[T]) segmentMatMul(c kernel.SegmentMatMul) error {
	return e.gatheredSegmentMatMul(c, nil)
}

// gatheredSegmentMatMul takes the given rows of X, or if those are nil, all in order.
func (e engine[T]) gatheredSegmentMatMul(c kernel.SegmentMatMul, rowsOfX []int32) error {
	s := schedules.Get()
	defer schedules.Put(s)
	if err := s.read(c.Segments); err != nil {
		return err
	}
	tasks := s.cutProducts(c.Rows, kernel.MatMul{N: c.N, K: c.K, TransB: c.TransW, A: c.X, B: c.W}, e.blockOfC)
	parallel.LoopBy(tasks, s.tasksPerRange(tasks), segmentMatMulBody[T]{c, e, s, rowsOfX})
	return nil
}

type segmentMatMulBody[T simd.Float] struct {
	kernel.SegmentMatMul
	engine   engine[T]
	schedule *schedule
	rowsOfX  []int32
}

func (c *segmentMatMulBody[T]) Run(lo, hi int) {
	g := c.engine.newGEMM()
	defer c.engine.scratch.put(g.scratch)
	g.a, g.c, g.depth = matrix{Buffer: c.X, stride: c.K, rows: c.rowsOfX}, matrix{Buffer: c.Y, stride: c.N}, c.K
	for task := lo; task < hi; task++ {
		j, row, column := c.schedule.find(task, c.N)
		run := j.segments[0]
		g.b, g.following = packedMatrix(c.W, run.weight, c.K, c.N, c.TransW), slab{}
		if task+1 < hi {
			next, _, column := c.schedule.find(task+1, c.N)
			b := packedMatrix(c.W, next.segments[0].weight, c.K, c.N, c.TransW)
			g.following = g.firstSlab(b, segment{rows: c.K}, column, min(next.width, c.N-column))
		}
		g.block(run.start+row, min(j.height, run.rows-row), column, min(j.width, c.N-column))
	}
}

func (e engine[T]) segmentWeightGrad(c kernel.SegmentWeightGrad) error {
	return e.gatheredWeightGrad(c, nil, nil)
}

// gatheredWeightGrad takes the given rows of A and of B, or where those are nil, all in order.
func (e engine[T]) gatheredWeightGrad(c kernel.SegmentWeightGrad, rowsOfA, rowsOfB []int32) error {
	s := schedules.Get()
	defer schedules.Put(s)
	if err := s.read(c.Segments); err != nil {
		return err
	}
	slices.SortStableFunc(s.segments, func(a, b segment) int { return cmp.Compare(a.weight, b.weight) })
	tasks, rest := 0, s.segments
	for weight := range c.Weights {
		n, rows := 0, 0
		for ; n < len(rest) && rest[n].weight == weight; n++ {
			rows += rest[n].rows
		}
		if n == 0 {
			e.fill(kernel.Fill{Dst: c.DW.Slice(weight*c.K*c.N, c.K*c.N)})
			continue
		}
		product := kernel.MatMul{Batch: 1, M: c.K, N: c.N, K: rows, TransA: true, A: c.A, B: c.B}
		tasks, rest = s.add(tasks, rest[:n], product, float64(rows)/float64(c.Rows), e.blockOfC), rest[n:]
	}
	parallel.LoopBy(tasks, s.tasksPerRange(tasks), segmentWeightGradBody[T]{c, e, s, rowsOfA, rowsOfB})
	return nil
}

type segmentWeightGradBody[T simd.Float] struct {
	kernel.SegmentWeightGrad
	engine           engine[T]
	schedule         *schedule
	rowsOfA, rowsOfB []int32
}

func (c *segmentWeightGradBody[T]) Run(lo, hi int) {
	g := c.engine.newGEMM()
	defer c.engine.scratch.put(g.scratch)
	g.a = matrix{Buffer: c.A, stride: c.K, transposed: true, rows: c.rowsOfA}
	g.b = matrix{Buffer: c.B, stride: c.N, rows: c.rowsOfB}
	for task := lo; task < hi; task++ {
		j, row, column := c.schedule.find(task, c.N)
		g.c, g.runs, g.following = packedMatrix(c.DW, j.segments[0].weight, c.K, c.N, false), j.segments, slab{}
		if task+1 < hi {
			next, _, column := c.schedule.find(task+1, c.N)
			g.following = g.firstSlab(g.b, next.segments[0], column, min(next.width, c.N-column))
		}
		g.block(row, min(j.height, c.K-row), column, min(j.width, c.N-column))
	}
}

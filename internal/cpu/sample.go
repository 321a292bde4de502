package cpu

import (
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/parallel"
)

// A row of logits is cut into blocks, whose peaks and masses come from the microkernels. Those
// rule most blocks out, so that few logits are ever looked at singly.
const sampleBlock = 128

// The areas of scratch memory that sampling uses.
const (
	givenLogits = iota
	penalisedLogits
	sampleWeights
	blockPeaks
	blockMasses
	blockShifts
)

func settingsOf(c *kernel.Sample, row int) kernel.SampleSettings {
	read := func(b kernel.Buffer, absent float64) float64 {
		if !b.Present() {
			return absent
		}
		return b.Float(row)
	}
	s := kernel.SampleSettings{Penalty: read(c.Penalty, 0), Temperature: read(c.Temperature, 1), TopP: read(c.TopP, 0), MinP: read(c.MinP, 0)}
	if c.TopK.Present() {
		s.TopK = c.TopK.Index(row)
	}
	return s
}

// historyOf is the ids that a row's penalty falls on. It is absent if there are none.
func historyOf(c *kernel.Sample, row int, penalty float64) kernel.Buffer {
	if penalty == 0 || penalty == 1 {
		return kernel.Buffer{}
	}
	width := c.History.Len / c.Rows
	history, n := c.History.Slice(row*width, width), 0
	for n < width && history.Index(n) >= 0 {
		n++
	}
	if n == 0 {
		return kernel.Buffer{}
	}
	return history.Slice(0, n)
}

func (e engine[T]) sample(c kernel.Sample) error {
	for row := range c.Rows {
		settings := settingsOf(&c, row)
		if err := settings.Check(); err != nil {
			return fmt.Errorf("in row %d, %w", row, err)
		}
		history := historyOf(&c, row, settings.Penalty)
		for i := range history.Len {
			if id := history.Index(i); id >= int64(c.Classes) {
				return kernel.IndexError{Noun: "History's id", Value: id, Row: row, Choices: c.Classes}
			}
		}
	}
	parallel.Loop(c.Rows, kernel.CeilDiv(grain, c.Classes), sampleLoop[T]{c, e})
	return nil
}

type sampleLoop[T simd.Float] struct {
	kernel.Sample
	e engine[T]
}

// sampler draws from one row at a time.
type sampler[T simd.Float] struct {
	rows[T]
	*shortlist
	kernel.SampleSettings
	logits, weights []T // a weight is exp((logit − peak) / temperature)
	peaks, masses   []T // of each block
	peak            T
}

func (l *sampleLoop[T]) Run(lo, hi int) {
	s, blocks := sampler[T]{rows: l.e.newRows(), shortlist: shortlists.Get()}, kernel.CeilDiv(l.Classes, sampleBlock)
	defer s.release()
	defer shortlists.Put(s.shortlist)
	s.weights, s.peaks, s.masses = s.area(sampleWeights, l.Classes), s.area(blockPeaks, blocks), s.area(blockMasses, blocks)
	ids, logProbs := kernel.Elements[int32](l.IDs), kernel.Elements[T](l.LogProbs)
	for row := lo; row < hi; row++ {
		ids[row], logProbs[row] = -1, T(math.NaN())
		s.SampleSettings = settingsOf(&l.Sample, row)
		given := s.read(givenLogits, l.Logits, row*l.Classes, l.Classes)
		s.survey(given)
		peak, total := float64(s.peak), s.weigh(1)
		if math.IsNaN(total) || math.IsInf(peak, 0) {
			continue
		}
		if history := historyOf(&l.Sample, row, s.Penalty); history.Present() {
			s.survey(s.penalise(history))
		}
		id := s.choose(kernel.Uniform(uint64(l.Seeds.Index(row))))
		ids[row], logProbs[row] = int32(id), T(float64(given[id])-peak-math.Log(total))
	}
}

// overBlocks runs a kernel with each block of the logits as a line.
func (s *sampler[T]) overBlocks(k *simd.Kernel[T], shifts, results []T, gain float64) {
	whole := len(s.logits) / sampleBlock
	t := simd.Tile[T]{X: s.logits, Out: s.weights, A: shifts, Acc: results, Rows: whole, Cols: sampleBlock, Stride: sampleBlock, K: T(gain)}
	if whole > 0 {
		s.run(k, t)
	}
	if done := whole * sampleBlock; done < len(s.logits) {
		t.X, t.Out, t.Acc, t.Rows, t.Cols = t.X[done:], t.Out[done:], t.Acc[whole:], 1, len(s.logits)-done
		s.run(k, t)
	}
}

// survey takes on a row, and finds its peaks.
func (s *sampler[T]) survey(logits []T) {
	s.logits = logits
	fill(s.peaks, T(math.Inf(-1)))
	s.overBlocks(&s.Max, nil, s.peaks, 0)
	s.peak = slices.Max(s.peaks)
}

// weigh finds the weights and the masses, and returns their total.
func (s *sampler[T]) weigh(temperature float64) (total float64) {
	shifts := s.area(blockShifts, len(s.peaks))
	fill(shifts, s.peak)
	clear(s.masses)
	// A gain of 0 or Inf would make NaN of a logit that is −Inf, or the peak.
	s.overBlocks(&s.ExpStore, shifts, s.masses, min(max(math.Log2E/temperature, 1e-37), math.MaxFloat32))
	for _, mass := range s.masses {
		total += float64(mass)
	}
	return total
}

// penalise returns a copy of the logits in which those of some ids are lower, once however often they are named.
func (s *sampler[T]) penalise(ids kernel.Buffer) []T {
	lowered := s.area(penalisedLogits, len(s.logits))
	copy(lowered, s.logits)
	for i := range ids.Len {
		id := ids.Index(i)
		if logit := float64(s.logits[id]); logit > 0 {
			lowered[id] = T(min(logit/s.Penalty, math.MaxFloat32))
		} else if !math.IsInf(logit, -1) {
			lowered[id] = T(max(logit*s.Penalty, -math.MaxFloat32))
		}
	}
	return lowered
}

// choose returns the id at a share u of the mass that the settings leave.
func (s *sampler[T]) choose(u float64) int {
	if s.Temperature == 0 {
		start := slices.Index(s.peaks, s.peak) * sampleBlock
		return start + slices.Index(s.logits[start:], s.peak)
	}
	total := s.weigh(s.Temperature)
	byCount, byMass := s.TopK > 0 && s.TopK < int64(len(s.logits)), s.TopP > 0 && s.TopP < 1
	switch {
	case byCount:
		s.gather(s.floorOfTopK())
		total = s.keepCount(int(s.TopK))
	case byMass:
		// All the logits below this weigh less together than top-p drops.
		s.gather(s.floorOf((1 - s.TopP) * total / float64(len(s.logits))))
	case s.MinP > 0:
		s.gather(s.floorOf(s.MinP))
	default:
		block, rest := passing(s.masses, u*total)
		start := block * sampleBlock
		id, _ := passing(s.weights[start:min(start+sampleBlock, len(s.weights))], rest)
		return start + id
	}
	if byMass {
		s.keepMass(s.TopP * total)
	}
	s.keepWeights(s.MinP)
	return s.draw(u)
}

// floorOf is a logit that is safely below any with some weight or more.
func (s *sampler[T]) floorOf(weight float64) float64 {
	return float64(s.peak) + s.Temperature*math.Log(weight/2)
}

// floorOfTopK is a logit that at least TopK reach: so many blocks have a peak of it or more.
func (s *sampler[T]) floorOfTopK() float64 {
	if s.TopK > int64(len(s.peaks)) {
		return math.Inf(-1)
	}
	s.spare = s.spare[:0]
	for _, peak := range s.peaks {
		s.spare = append(s.spare, share{float64(peak), 1})
	}
	floor, _ := boundary(s.spare, float64(s.TopK))
	return floor
}

// gather lists the ids whose logits reach floor, and that can be drawn at all.
func (s *sampler[T]) gather(floor float64) {
	s.candidates = s.candidates[:0]
	for block, peak := range s.peaks {
		if float64(peak) < floor || s.masses[block] == 0 {
			continue
		}
		for id := block * sampleBlock; id < min((block+1)*sampleBlock, len(s.logits)); id++ {
			if logit := float64(s.logits[id]); logit >= floor && s.weights[id] > 0 {
				s.candidates = append(s.candidates, candidate{share{logit, float64(s.weights[id])}, id})
			}
		}
	}
}

// passing finds where the running sum of some weights passes a mass, and what was left of the mass
// before it. If rounding keeps it from passing, that is at the last weight above 0.
func passing[T simd.Float](weights []T, mass float64) (at int, rest float64) {
	for i, weight := range weights {
		if weight == 0 {
			continue
		}
		at, rest = i, mass
		mass -= float64(weight)
		if mass < 0 {
			break
		}
	}
	return at, rest
}

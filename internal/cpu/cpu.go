// Package cpu is the CPU back end. It plans each call, splits it among the
// workers and runs the microkernels of package simd.
package cpu

import (
	"sync/atomic"

	"github.com/fusegrad/fusegrad/internal/cpu/simd"
	"github.com/fusegrad/fusegrad/internal/kernel"
)

// Backend runs calls on host buffers. It is safe for concurrent use.
type Backend struct{}

var forced atomic.Pointer[simd.ISA]

// Force makes every later call use isa, until restore is called. It is for tests.
func Force(isa simd.ISA) (restore func()) {
	previous := forced.Swap(&isa)
	return func() { forced.Store(previous) }
}

// ISA is the instruction set in use.
func ISA() (simd.ISA, error) {
	if isa := forced.Load(); isa != nil {
		return *isa, nil
	}
	return simd.Best()
}

// Run carries out c.
func (b Backend) Run(op string, call kernel.Call) error {
	switch c := call.(type) {
	case kernel.Sequence:
		return c.RunOn(b, op)
	case kernel.Invalid:
		return c.Err
	case kernel.Copy:
		copyBuffer(c)
		return nil
	case kernel.StridedCopy:
		stridedCopy(c)
		return nil
	case kernel.Procedure:
		return c.Run(b, op)
	case kernel.Scatter:
		scatter(c)
		return nil
	case kernel.Map:
		return runMap(c)
	case kernel.MapAndSum:
		return runMapAndSum(c)
	case kernel.Gather:
		return gather(c)
	case kernel.DocumentSpans:
		return documentSpans(c)
	}
	isa, err := ISA()
	if err != nil {
		return err
	}
	if c, ok := call.(kernel.Cast); ok {
		cast(isa.Codecs, c)
		return nil
	}
	if kernel.DataType(call) == kernel.Float64 {
		return engine[float64]{isa.Float64, isa.Codecs, &doubleScratch}.run(call)
	}
	return engine[float32]{isa.Float32, isa.Codecs, &singleScratch}.run(call)
}

// engine runs the calls that compute in T.
type engine[T simd.Float] struct {
	*simd.Set[T]
	codecs  *simd.Codecs
	scratch *scratchPool[T]
}

// converter takes scratch memory, which the caller must put back.
func (e engine[T]) converter() converter[T] { return converter[T]{e.codecs, e.scratch.get()} }

func (e engine[T]) run(call kernel.Call) error {
	switch c := call.(type) {
	case kernel.SoftMax:
		e.softMax(c)
	case kernel.SoftMaxGrad:
		e.softMaxGrad(c)
	case kernel.SparseMax:
		e.sparseMax(c)
	case kernel.SparseMaxGrad:
		e.sparseMaxGrad(c)
	case kernel.MaskedSoftMax:
		e.maskedSoftMax(c)
	case kernel.MaskedSoftMaxGrad:
		e.maskedSoftMaxGrad(c)
	case kernel.Rebase:
		rebase[T](c)
	case kernel.Rescale:
		e.rescale(c)
	case kernel.Stats:
		e.stats(c)
	case kernel.StatsGrad:
		e.statsGrad(c)
	case kernel.LogSumExp:
		e.logSumExp(c)
	case kernel.LogSumExpGrad:
		e.logSumExpGrad(c)
	case kernel.CrossEntropy:
		return e.crossEntropy(c)
	case kernel.CrossEntropyGrad:
		e.crossEntropyGrad(c)
	case kernel.Divergence:
		e.divergence(c)
	case kernel.MatMul:
		return e.matMulWithEpilogue(c)
	case kernel.SegmentMatMul:
		return e.segmentMatMul(c)
	case kernel.SegmentWeightGrad:
		return e.segmentWeightGrad(c)
	case kernel.Attention:
		e.attention(c)
	case kernel.AttentionGrad:
		e.attentionGrad(c)
	case kernel.Norm:
		e.norm(c)
	case kernel.NormGrad:
		return e.normGrad(c)
	case kernel.Rotate:
		e.rotate(c)
	case kernel.Dropout:
		e.dropout(c)
	case kernel.SumSquares:
		e.sumSquares(c)
	case kernel.Route:
		e.route(c)
	case kernel.Axpby:
		e.axpby(c)
	case kernel.GatherGrad:
		return e.gatherGrad(c)
	case *kernel.AdamWStep:
		e.adamWStep(c)
	case kernel.AdamW:
		e.adamW(c)
	case kernel.Fill:
		e.fill(c)
	case kernel.Reduce:
		return e.reduce(c)
	case kernel.RotaryAngles:
		return e.rotaryAngles(c)
	case kernel.DocumentPositions:
		documentPositions(c)
	case kernel.Predictions:
		e.predictions(c)
	case kernel.PredictedClasses:
		predictedClasses[T](c)
	case kernel.DivergenceShards:
		divergenceShards[T](c)
	case kernel.GatedExperts:
		return e.gatedExperts(c)
	case kernel.GatedExpertsGrad:
		return e.gatedExpertsGrad(c)
	case kernel.ExpertLoad:
		expertLoad(c)
	case kernel.MeanWeights:
		meanWeights[T](c)
	case kernel.CachedAttention:
		return e.cachedAttention(c)
	case kernel.Sample:
		return e.sample(c)
	default:
		return kernel.Unsupported(call)
	}
	return nil
}

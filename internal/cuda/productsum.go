package cuda

import (
	"cmp"
	"errors"
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// sumPlan is any call that productsum.cu has a kernel for.
type sumPlan struct {
	epilogue  string
	m, n      int
	tileWidth int
	transB    bool
	terms     []sumFactors
	biases    [2]kernel.Buffer
	in        [2]kernel.Buffer
	strides   [3]int // of the left factors, of the right ones, and of the rest; or 0 if they are packed
	out       [3]kernel.Buffer
}

// sumFactors has a right factor for each half of a tile. One may be absent.
type sumFactors struct {
	depth int
	left  kernel.Buffer
	right [2]kernel.Buffer
}

func sumPlanOf(call kernel.Call) (p sumPlan, ok bool) {
	switch c := call.(type) {
	case kernel.ProductSum:
		p = sumPlan{epilogue: "plain", m: c.M, n: c.N, tileWidth: sumTileSide, transB: c.TransB, biases: [2]kernel.Buffer{c.Bias, c.Bias}}
		p.out[0] = c.C
		for _, t := range c.Terms {
			p.terms = append(p.terms, sumFactors{t.K, t.A, [2]kernel.Buffer{t.B, t.B}})
		}
	case kernel.GatedProducts:
		p, _ = sumPlanOf(c.Gate)
		p.epilogue, p.tileWidth, p.biases[1], p.out[1], p.out[2] = "gated", sumTileSide/2, c.Up.Bias, c.Up.C, c.Y
		for i := range p.terms {
			p.terms[i].right[1] = kernel.Buffer{}
		}
		p.terms[0].right[1] = c.Up.Terms[0].B
		for _, t := range c.Up.Terms[1:] {
			p.terms = append(p.terms, sumFactors{t.K, t.A, [2]kernel.Buffer{1: t.B}})
		}
	case kernel.GatedProductsGrad:
		p, _ = sumPlanOf(c.Upstream)
		p.epilogue, p.in, p.out = "gatedGrad", [2]kernel.Buffer{c.Gate, c.Up}, [3]kernel.Buffer{c.DGate, c.DUp}
	default:
		return p, false
	}
	return p, true
}

func (p sumPlan) stored() kernel.Type { return p.terms[0].left.Type }

func (p sumPlan) tiles() int {
	return kernel.CeilDiv(p.m, sumTileSide) * kernel.CeilDiv(p.n, p.tileWidth)
}

// rounds is how many tiles the busiest cluster takes, and use is the share of the card's time in those that is not wasted.
func (l limits) rounds(p sumPlan) (rounds int, use float64) {
	clusters := l.multiprocessors / 2
	rounds = kernel.CeilDiv(p.tiles(), clusters)
	return rounds, float64(p.m) * float64(p.n) / float64(rounds*clusters*sumTileSide*p.tileWidth)
}

// multiplyShallow does nothing unless c, with any addend, is faster as a sum of one term than by cuBLAS. That is where a
// cluster takes several tiles of little depth, since much of cuBLAS's time then goes to writing them.
func (d *Device) multiplyShallow(c kernel.MatMul, addend kernel.Buffer) (done bool, err error) {
	const deepest, leastUse = 4096, 0.9
	if c.Batch > 1 || c.TransA || c.Accumulate || c.K > deepest || !c.C.Type.IsHalf() || c.Mixed() || c.Bias.Present() && c.Bias.Type != c.C.Type {
		return false, nil
	}
	p, _ := sumPlanOf(kernel.ProductSum{M: c.M, N: c.N, TransB: c.TransB, Terms: []kernel.Factors{{K: c.K, A: c.A, B: c.B}}, Bias: c.Bias, C: c.C})
	p.strides[0], p.strides[1], p.strides[2] = c.Strides()
	if addend.Present() {
		p.epilogue, p.in[0] = "adding", addend
	}
	offsets := c.A.Device | c.B.Device | c.C.Device | c.Bias.Device | addend.Device | uint64(2*(p.strides[0]|p.strides[1]|p.strides[2]))
	if rounds, use := d.rounds(p); rounds < 2 || use < leastUse || offsets%vectorBytes != 0 || !d.takesSum(p) {
		return false, nil
	}
	task, err := d.prepareSum(p)
	if err != nil {
		return true, err
	}
	return true, task()
}

// takesSum leaves to cuBLAS, which has smaller tiles, a long product that would keep much of the card idle.
func (d *Device) takesSum(p sumPlan) bool {
	const fewestRows, briefSteps, leastUse = 128, 24, 0.8
	sides, steps := p.n, 0
	for _, t := range p.terms {
		sides, steps = sides|t.depth, steps+kernel.CeilDiv(t.depth, boxSide)
	}
	maps := 2*len(p.terms) + int(flag(p.terms[0].right[0] != p.terms[0].right[1]))
	if d.computeMajor != 9 || sumSharedBytes > d.sharedPerBlock-staticShared || !p.stored().IsHalf() || maps > mostSumMaps ||
		sides*p.stored().Size()%vectorBytes != 0 || p.m < fewestRows || p.m|sides > math.MaxInt32/2 {
		return false
	}
	rounds, use := d.rounds(p)
	return (use >= leastUse || rounds*steps <= briefSteps) && d.hasTMA()
}

// hasTMA asks the driver ahead of time, since a fused call has no other kernel to turn to.
func (d *Device) hasTMA() bool {
	const anywhere, pitch = 1 << 20, 2 * boxSide
	return !d.refusesTMA(new(tensorMap).encode(anywhere, boxSide, []int{boxSide, boxSide, 1}, pitch, boxSide*pitch))
}

func (p sumPlan) arguments() (a productSumArgs, err error) {
	a.termCount, a.m, a.n, a.pitch = int64(len(p.terms)), int64(p.m), int64(p.n), int64(cmp.Or(p.strides[2], p.n))
	a.in = [2]uint64{p.in[0].Device, p.in[1].Device}
	a.biases = [2]uint64{p.biases[0].Device, p.biases[1].Device}
	a.out = [3]uint64{p.out[0].Device, p.out[1].Device, p.out[2].Device}
	for i, t := range p.terms {
		a.steps += int64(kernel.CeilDiv(t.depth, boxSide))
		if i == 0 || t.depth > briefDepth {
			a.wholeSteps = a.steps
		}
	}
	mapOf := func(b kernel.Buffer, rows, columns, stride int, boxRows, boxColumns uint32) int64 {
		if !b.Present() {
			return -1
		}
		pitch := 2 * cmp.Or(stride, columns)
		err = errors.Join(err, a.maps[a.mapCount].encodeBoxes(b.Device, boxColumns, boxRows, []int{columns, rows, 1}, pitch, pitch*rows))
		a.mapCount++
		return a.mapCount - 1
	}
	for i, t := range p.terms {
		term, stepDepth := &a.terms[i], uint32(boxSide)
		if int64(len(p.terms)-i) <= a.steps-a.wholeSteps {
			stepDepth = briefDepth
		}
		term.depth, term.left = int64(t.depth), mapOf(t.left, p.m, t.depth, p.strides[0], sumTileSide/2, stepDepth)
		for half, b := range t.right {
			switch {
			case half > 0 && b == t.right[0]:
				term.right[half] = term.right[0]
			case p.transB:
				term.right[half] = mapOf(b, p.n, t.depth, p.strides[1], sumTileSide/2, stepDepth)
			default:
				term.right[half] = mapOf(b, t.depth, p.n, p.strides[1], stepDepth, boxSide)
			}
		}
	}
	return a, err
}

func (d *Device) prepareSum(p sumPlan) (kernel.Task, error) {
	a, err := p.arguments()
	name := kernelOf("productsum", p.epilogue+"Sum", p.stored())
	if p.transB {
		name.name += "Transposed"
	}
	g := grid{blocks: 2 * min(p.tiles(), d.multiprocessors/2), threads: sumThreads, shared: sumSharedBytes, mayShare: true}
	return func() error { return launch(d, name, g, a) }, err
}

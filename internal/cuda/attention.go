package cuda

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

func scoreMaskOf(m kernel.Mask, c kernel.AttentionArgs) scoreMask {
	stride := func(rows int) int64 { return int64(m.Offset(rows) - m.Start) }
	s := scoreMask{data: m.Device, typ: int64(m.Type), perKey: int64(m.Step)}
	s.perBatch, s.perHead, s.perQuery = stride(c.Heads*c.Queries), stride(c.Queries), stride(1)
	return s
}

// attentionSide is how many rows a warp group owns, or a block without tensor cores.
const attentionSide = 64

func headTensorOf(t kernel.HeadTensor) headTensor {
	return headTensor{data: t.Device, perBatch: int64(t.Batch), perHead: int64(t.Head), perRow: int64(t.Position)}
}

func newAttentionArgs(c kernel.AttentionGrad) attentionArgs {
	a := attentionArgs{
		batch: int64(c.Batch), heads: int64(c.Heads), keyHeads: int64(c.KeyHeads), queries: int64(c.Queries), keys: int64(c.Keys), dim: int64(c.Dim),
		paddedQueries: int64(kernel.CeilDiv(c.Queries, attentionSide) * attentionSide), scale: c.Scale, diagonal: int64(c.Keys),
		general: flag(c.Masks.Hide.Present() || c.Masks.Add.Present() || c.Scale < 1e-30),
		saved:   c.Saved.Device, hide: scoreMaskOf(c.Masks.Hide, c.AttentionArgs), add: scoreMaskOf(c.Masks.Add, c.AttentionArgs),
	}
	a.q, a.dq = headTensorOf(c.OfQueries(c.Q, c.QStrides)), headTensorOf(c.OfQueries(c.DQ, c.DQStrides))
	a.k, a.dk = headTensorOf(c.OfKeys(c.K, c.KStrides)), headTensorOf(c.OfKeys(c.DK, c.DKStrides))
	a.v, a.dv = headTensorOf(c.OfKeys(c.V, c.VStrides)), headTensorOf(c.OfKeys(c.DV, c.DVStrides))
	a.out, a.dOut = headTensorOf(c.OfQueries(c.Out, c.OutStrides)), headTensorOf(c.OfQueries(c.DOut, c.DOutStrides))
	if c.Masks.Queries > 0 {
		a.diagonal = int64(c.Masks.Diagonal)
	}
	return a
}

// blocks is how many it takes to own all the queries, or all the keys.
func (a *attentionArgs) blocks(ofKeys bool, rows int) int {
	if ofKeys {
		return int(a.batch*a.keyHeads) * kernel.CeilDiv(int(a.keys), rows)
	}
	return int(a.batch*a.heads) * kernel.CeilDiv(int(a.queries), rows)
}

// reduceAttention is reduceMasks for the whole call.
func reduceAttention(c *kernel.AttentionGrad) error {
	switch {
	case c.ValueDim != 0:
		return lacks("a v with a head size of its own")
	case c.SharedKeys:
		return lacks("a k and v that the batch shares")
	case c.Dropout.Seed.Present():
		return lacks("WithDropout")
	case c.LSE.Present():
		return lacks("the log-sum-exp of attention")
	case c.DBias.Present():
		return lacks("the gradient of WithScoreBias, with fewer heads of keys than of queries,")
	case c.Masks.HidesLeft() || c.Masks.Cap != 0 || c.Masks.Sinks.Present() || c.Masks.Bias.Present():
		return lacks("an option")
	}
	return nil
}

func lacks(what string) error {
	return fmt.Errorf("%w: %s has no GPU kernel", errors.ErrUnsupported, what)
}

// attention is the backward pass if c has DOut, and otherwise the forward pass.
func (d *Device) attention(c kernel.AttentionGrad) error {
	if err := reduceAttention(&c); err != nil {
		return err
	}
	const most = math.MaxInt32 / 4
	if max(c.Queries, c.Keys, c.Batch*c.Heads) > most {
		return fmt.Errorf("there are %d queries, %d keys and %d heads in all; a GPU takes at most %d of each", c.Queries, c.Keys, c.Batch*c.Heads, most)
	}
	plan := d.flashPlanFor(c.AttentionArgs, true)
	if plan != nil && !inWholeVectors(c) {
		return d.attendPadded(c)
	}
	a := newAttentionArgs(c)
	finiteKeys := c.OfKeys(kernel.Buffer{}, kernel.HeadStrides{})
	if c.DOut.Present() {
		rows := int(a.batch * a.heads * a.paddedQueries)
		offsets := 2 * rows * c.Saved.Type.Size()
		work, err := d.workspace(offsets + c.Batch*finiteKeys.Batch*c.K.Type.Size()*int(flag(plan != nil)))
		if err != nil {
			return err
		}
		a.offsets = work.Device
		finiteKeys.Device = work.Device + uint64(offsets)
		if err := launch(d, kernelOf("attention", "prepareRows", c.Q.Type), oneEach(8*rows), a); err != nil {
			return err
		}
	}
	var maps flashMaps
	if plan != nil && plan.generation == 9 && d.refusesTMA(maps.describe(c, finiteKeys)) {
		plan = d.flashPlanFor(c.AttentionArgs, false)
	}
	if plan != nil {
		return plan.run(d, c, a, maps, headTensorOf(finiteKeys))
	}
	if !c.DOut.Present() {
		return d.attendPlainly("forward", c.Q.Type, a, 1, false)
	}
	if c.DQ.Present() {
		if err := d.attendPlainly("queryGrad", c.Q.Type, a, 2, false); err != nil {
			return err
		}
	}
	if !c.DK.Present() && !c.DV.Present() {
		return nil
	}
	return d.attendPlainly("keyValueGrad", c.Q.Type, a, 2, true)
}

// attendPlainly launches a kernel without tensor cores, which holds so many tiles of its own rows.
func (d *Device) attendPlainly(name string, stored kernel.Type, a attentionArgs, owned int, ofKeys bool) error {
	const sliceBytes, threads = 256, 128
	size := stored.Compute().Size()
	step := sliceBytes / size
	shared := func() int {
		return attentionSide*(step*size+vectorBytes) + (2*step+owned*attentionSide)*(sliceBytes+vectorBytes)
	}
	if d.computeMajor < 9 || 2*shared() > d.sharedPerSM {
		name, step = name+"InShortSteps", step/2
	}
	g := grid{blocks: a.blocks(ofKeys, attentionSide), blocksY: kernel.CeilDiv(int(a.dim)*size, sliceBytes), threads: threads, shared: shared(), mayShare: true}
	return launch(d, kernelOf("attention", name, stored), g, a)
}

// inWholeVectors reports whether every row of c's tensors is made of aligned vectors, as the tensor cores' kernels need.
func inWholeVectors(c kernel.AttentionGrad) bool {
	return !slices.ContainsFunc(c.Operands(), func(o kernel.HeadOperand) bool {
		return (o.Dim|o.Batch|o.Head|o.Position)%flashDimStep != 0 || o.Device%vectorBytes != 0
	})
}

// attendPadded works on packed copies whose rows are whole vectors.
func (d *Device) attendPadded(c kernel.AttentionGrad) error {
	padded := kernel.CeilDiv(c.Dim, flashDimStep) * flashDimStep
	size := func(o kernel.HeadOperand) int { return o.Batches * o.Heads * o.Length * padded }
	operands, elements := c.Operands(), 0
	for _, o := range operands {
		elements += size(o)
	}
	return d.WithScratch(elements*c.Q.Type.Size(), func(scratch kernel.Buffer) error {
		scratch = scratch.As(c.Q.Type)
		before, after, used := kernel.Sequence{kernel.Fill{Dst: scratch}}, kernel.Sequence{}, 0
		for _, o := range operands {
			copied, given := scratch.Slice(used, size(o)), o.Layout()
			wide := kernel.PackedStrides([]int{o.Batches, o.Heads, o.Length, padded})
			if o.Written {
				after = append(after, kernel.StridedCopy{Shape: given.Shape, SrcStrides: wide, DstStrides: given.Strides, Src: copied, Dst: o.Buffer})
			} else {
				before = append(before, kernel.StridedCopy{Shape: given.Shape, SrcStrides: given.Strides, DstStrides: wide, Src: o.Buffer, Dst: copied})
			}
			o.Replace(copied, kernel.HeadStrides{})
			used += copied.Len
		}
		c.Dim = padded
		return d.Run("", kernel.Sequence{before, c, after})
	})
}

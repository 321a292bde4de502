package nn

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/ops"
)

// LoRA is a linear layer with a low-rank adapter:
//
//	y = Base(x) + Up(Scale · Down(Dropout(x)))
//
// To keep Base frozen, leave its parameters out of gorgonia.Grad. For several adapters in one batch, see [MultiLoRA].
type LoRA struct {
	Base     *Linear
	Down, Up *Linear // [rank, in] and [out, rank], without biases
	Scale    float64
	Dropout  Dropout
}

// NewLoRA adds Down and Up under peft's names, name.lora_A.weight and name.lora_B.weight.
// Up starts at zero, so that the layer starts as base, and Scale at 1.
func NewLoRA(params *Params, name string, base *Linear, rank int) (*LoRA, error) {
	if base == nil || !base.Weight.hasRank(2) {
		return nil, errors.New("nn.NewLoRA: base has no Weight; make it with NewLinear")
	}
	in, out := base.sizes()
	l := &LoRA{Base: base, Up: new(Linear), Scale: 1}
	var err error
	l.Down, err = newLinear(params, name+".lora_A", in, rank, false)
	if err == nil {
		l.Up.Weight, err = params.add(name+".lora_B.weight", constantly(0), out, rank)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.NewLoRA: %w", err)
	}
	return l, nil
}

func (l *LoRA) check() error {
	if l == nil || slices.ContainsFunc([]*Linear{l.Base, l.Down, l.Up}, func(part *Linear) bool { return part == nil || !part.Weight.hasRank(2) }) {
		return errors.New("one of Base, Down and Up has no Weight; make the layer with NewLoRA")
	}
	in, out := l.Base.sizes()
	downIn, rank := l.Down.sizes()
	upIn, upOut := l.Up.sizes()
	switch {
	case downIn != in || upIn != rank || upOut != out:
		return fmt.Errorf("its Base maps %d to %d, but Down maps %d to %d, and Up %d to %d", in, out, downIn, rank, upIn, upOut)
	case l.Down.Bias != nil || l.Up.Bias != nil:
		return errors.New("its Down or Up has a Bias")
	case !(math.Abs(l.Scale) <= math.MaxFloat32):
		return fmt.Errorf("its Scale is %v; want a finite number", l.Scale)
	default:
		return nil
	}
}

// Forward implements [Layer].
func (l *LoRA) Forward(x *Node) (*Node, error) {
	if err := l.check(); err != nil {
		return nil, fmt.Errorf("nn.LoRA: %w", err)
	}
	base, baseErr := l.Base.Forward(x)
	// The scale falls on the narrow side, where it costs almost nothing.
	update, updateErr := Sequential{l.Dropout, l.Down, Scale{l.Scale}, l.Up}.Forward(x)
	if err := cmp.Or(baseErr, updateErr); err != nil {
		return nil, err
	}
	return ops.Add(base, update)
}

// Merge adds Scale·Up·Down to the Weight of Base, and rounds each sum once. Base alone then does what the layer did.
// A half type loses most of a small update that way.
func (l *LoRA) Merge() error {
	err := l.check()
	if err == nil {
		err = l.merge()
	}
	if err != nil {
		return fmt.Errorf("nn.LoRA.Merge: %w", err)
	}
	return nil
}

func (l *LoRA) merge() error {
	stored := l.Base.Weight.spec().Type()
	weights, weightsErr := l.Base.Weight.fetchAs(stored.Compute())
	down, downErr := l.Down.Weight.fetchAs(stored.Compute())
	up, upErr := l.Up.Weight.fetchAs(stored.Compute())
	update, updateErr := kernel.AllocHost(stored.Compute(), weights.Len)
	merged, mergedErr := kernel.AllocHost(stored, weights.Len)
	if err := cmp.Or(weightsErr, downErr, upErr, updateErr, mergedErr); err != nil {
		return err
	}
	rank, out := l.Up.sizes()
	in, _ := l.Down.sizes()
	product := kernel.MatMul{Batch: 1, M: out, N: in, K: rank, TransA: l.Up.Transposed, TransB: l.Down.Transposed, A: up, B: down, C: update}
	if l.Base.Transposed {
		product = kernel.MatMul{Batch: 1, M: in, N: out, K: rank, TransA: !l.Down.Transposed, TransB: !l.Up.Transposed, A: down, B: up, C: update}
	}
	if err := (cpu.Backend{}).Run("", product); err != nil {
		return err
	}
	for i := range merged.Len {
		merged.SetFloat(i, weights.Float(i)+l.Scale*update.Float(i))
	}
	return l.Base.Weight.set(merged)
}

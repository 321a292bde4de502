package nn

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/fusegrad/fusegrad/ops"
)

// GLU is a gated feed-forward block of any layers: Down of the Activation of Gate and Up.
type GLU struct {
	Gate, Up, Down Layer
	Activation     func(gate, up *Node) (*Node, error) // such as [ops.SwiGLU] or [ops.GeGLUTanh]
}

// Forward implements [Layer].
func (l GLU) Forward(x *Node) (*Node, error) {
	if l.Gate == nil || l.Up == nil || l.Down == nil || l.Activation == nil {
		return nil, errors.New("nn.GLU: one of Gate, Up, Down and Activation is nil")
	}
	gate, gateErr := Sequential{l.Gate}.Forward(x)
	up, upErr := Sequential{l.Up}.Forward(x)
	if err := cmp.Or(gateErr, upErr); err != nil {
		return nil, err
	}
	return Sequential{Func(func(gate *Node) (*Node, error) { return l.Activation(gate, up) }), l.Down}.Forward(gate)
}

// SwiGLU is a feed-forward block: Down of the [ops.SwiGLU] of Gate and Up.
type SwiGLU struct{ Gate, Up, Down *Linear }

// NewSwiGLU adds the parameters name.gate.weight, name.up.weight and name.down.weight. It has no biases.
func NewSwiGLU(params *Params, name string, width, hidden int) (*SwiGLU, error) {
	l, err := newGLUWeights(params, name, width, hidden)
	if err != nil {
		return nil, fmt.Errorf("nn.NewSwiGLU: %w", err)
	}
	return &l, nil
}

func newGLUWeights(params *Params, name string, width, hidden int) (SwiGLU, error) {
	var l SwiGLU
	var errs [3]error
	l.Gate, errs[0] = newLinear(params, name+".gate", width, hidden, false)
	l.Up, errs[1] = newLinear(params, name+".up", width, hidden, false)
	l.Down, errs[2] = newLinear(params, name+".down", hidden, width, false)
	return l, cmp.Or(errs[:]...)
}

// Forward implements [Layer].
func (l *SwiGLU) Forward(x *Node) (*Node, error) {
	if l == nil {
		return nil, errors.New("nn.SwiGLU: the layer is nil")
	}
	return GLU{l.Gate, l.Up, l.Down, ops.SwiGLU}.Forward(x)
}

// GeGLU is [SwiGLU] with [ops.GeGLU], or if Tanh is set, with [ops.GeGLUTanh] as in Gemma.
type GeGLU struct {
	Gate, Up, Down *Linear
	Tanh           bool
}

// NewGeGLU adds the same parameters as [NewSwiGLU].
func NewGeGLU(params *Params, name string, width, hidden int) (*GeGLU, error) {
	l, err := newGLUWeights(params, name, width, hidden)
	if err != nil {
		return nil, fmt.Errorf("nn.NewGeGLU: %w", err)
	}
	return &GeGLU{Gate: l.Gate, Up: l.Up, Down: l.Down}, nil
}

// Forward implements [Layer].
func (l *GeGLU) Forward(x *Node) (*Node, error) {
	if l == nil {
		return nil, errors.New("nn.GeGLU: the layer is nil")
	}
	activation := ops.GeGLU
	if l.Tanh {
		activation = ops.GeGLUTanh
	}
	return GLU{l.Gate, l.Up, l.Down, activation}.Forward(x)
}

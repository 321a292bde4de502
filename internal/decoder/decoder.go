// Package decoder describes one pass through a pretrained model. It is what a pretrained.ForwardOption
// sets, so that package generate can put its cache and its adapters into any family.
package decoder

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// Pass is the settings of one use of a model. Any of them may be left out.
type Pass struct {
	Dtype       tensor.Dtype // of the activations
	Documents   *nn.Node
	Seed        *nn.Node            // of dropout, which is off without one
	Adapter     map[string]*nn.LoRA // by the module's name
	Balance     bool                // whether the loss has the experts' balance loss
	LossOptions []ops.LossOption

	// Positions are [batch, seq] or [seq]. Otherwise they count from 0 in each document.
	Positions *nn.Node
	// Attend takes the place of causal attention. It gets [batch, heads, seq, dim], after any norms and rotation.
	Attend func(a Attention, q, k, v *nn.Node) (*nn.Node, error)
	// Project gets the input and the output of each projection, and returns what stands for the output.
	Project func(m Module, x, y *nn.Node) (*nn.Node, error)
	// Head gets the last hidden states, and the layer that would make logits of them. It returns what stands for those.
	Head func(hidden *nn.Node, head nn.Layer) (*nn.Node, error)
}

// Attention is the settings of one layer's attention.
type Attention struct {
	Layer  int
	Window int // how many keys a query sees, its own included; or 0 for all
	Scale  float64
}

// Module is a projection that an adapter can change, under its name in transformers.
type Module struct {
	Name    string
	In, Out int
}

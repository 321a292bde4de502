package pretrained

import (
	"cmp"
	"fmt"

	"github.com/fusegrad/fusegrad/nn"
)

type expertSettings struct {
	Experts       int     `json:"num_experts"`
	LocalExperts  *int    `json:"num_local_experts"` // the same, by another name
	ExpertsChosen int     `json:"num_experts_per_tok"`
	ExpertHidden  int     `json:"moe_intermediate_size"`
	Renormalize   bool    `json:"norm_topk_prob"`
	SparseStep    int     `json:"decoder_sparse_step"`
	DenseLayers   []int   `json:"mlp_only_layers"`
	BalanceWeight float64 `json:"router_aux_loss_coef"`
	RouterJitter  float64 `json:"router_jitter_noise"`
}

func (e expertSettings) expertCount() int { return valueOr(e.LocalExperts, e.Experts) }

// expertNames are those of each expert's three matrices in a file.
type expertNames struct{ gate, up, down string }

func (s scope) experts(names expertNames, hidden int, renormalize bool) nn.Layer {
	count := s.expertCount()
	s.refuse(cmp.Or(checkRange("the number of experts", count, 1, maxCount), checkRange("num_experts_per_tok", s.ExpertsChosen, 1, count),
		checkRange("the experts' hidden size", hidden, 1, maxSize)))
	if s.Activation != "silu" && s.Activation != "swish" {
		s.refuse(fmt.Errorf("the activation is %q; for experts, want silu", s.Activation))
	}
	if s.RouterJitter != 0 && s.pass.Seed != nil {
		s.refuse(fmt.Errorf("router_jitter_noise is %v, which is not supported; train without WithDropout", s.RouterJitter))
	}
	layer := &nn.GatedMoE{
		Router: &nn.Linear{Weight: s.param("gate.weight", count, s.Width)},
		GateUp: s.stack("gate_up_proj", hidden, s.Width, names.gate, names.up),
		Down:   s.stack("down_proj", s.Width, hidden, names.down),
		TopK:   s.ExpertsChosen, Renormalize: renormalize,
	}
	if !s.pass.Balance {
		return layer
	}
	return nn.Func(func(x *Node) (*Node, error) {
		parts, err := layer.ForwardParts(x, nil)
		s.balanceLosses = append(s.balanceLosses, parts.BalanceLoss)
		return parts.Output, err
	})
}

// stack is a parameter that holds some matrices of every expert, each of rows × columns.
func (s scope) stack(name string, rows, columns int, matrices ...string) *nn.Param {
	s = s.at("experts")
	if s.loader != nil && s.err == nil {
		var pieces []piece
		for expert := range s.expertCount() {
			for _, matrix := range matrices {
				pieces = append(pieces, piece{fmt.Sprintf("%s%d.%s.weight", s.path, expert, matrix), []int{rows, columns}})
			}
		}
		s.fail(s.loader.loadStack(s.path+name, []int{s.expertCount(), len(matrices) * rows, columns}, pieces))
	}
	return s.model.weights[s.path+name]
}

// addBalanceLoss multiplies by the number of chosen experts, since the weight is meant for transformers' loss, which is that at an even load.
func (w *wiring) addBalanceLoss(loss *Node) (*Node, error) {
	if len(w.balanceLosses) == 0 {
		return loss, nil
	}
	if !loss.IsScalar() {
		return nil, fmt.Errorf("WithBalanceLoss needs a loss that is one number, not of shape %v", []int(loss.Shape()))
	}
	var sum nn.Sequential
	for _, term := range w.balanceLosses[1:] {
		sum = append(sum, nn.Add{Term: term})
	}
	weight := w.BalanceWeight * float64(w.ExpertsChosen) / float64(len(w.balanceLosses))
	return nn.Sequential{sum, nn.Scale{Factor: weight}, nn.Add{Term: loss}}.Forward(w.balanceLosses[0])
}

package pretrained

import (
	"errors"
	"fmt"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/decoder"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

// ForwardOption changes one use of a model.
type ForwardOption func(*decoder.Pass) error

// WithComputeDtype sets the type of the activations, which is otherwise that of the weights. Float32 weights are cast
// to a half type on the way, and stay float32 for the optimiser. Float32 activations read half weights as they are.
func WithComputeDtype(dt tensor.Dtype) ForwardOption {
	return func(p *decoder.Pass) error {
		p.Dtype = dt
		return checkFloat("WithComputeDtype", dt)
	}
}

// WithAdapter applies an adapter, which may have been made for another copy of the model. Nil stands for none.
func WithAdapter(a *Adapter) ForwardOption {
	return func(p *decoder.Pass) error {
		if a == nil {
			return nil
		}
		if p.Adapter != nil {
			return errors.New("WithAdapter is given twice")
		}
		p.Adapter = a.layers
		return a.check()
	}
}

// WithDocuments says that a row packs several documents: attention and positions start anew wherever the id changes.
// ids is integers, shaped like the tokens. The last target of each document is the caller's to set, to −100 if no token follows.
func WithDocuments(ids *Node) ForwardOption {
	return func(p *decoder.Pass) (err error) {
		p.Documents = ids
		p.Positions, err = ops.DocumentPositions(ids)
		return err
	}
}

// WithDropout applies the dropout that the model's and the adapter's settings have, which is otherwise off.
// seed is as for [ops.Dropout].
func WithDropout(seed *Node) ForwardOption {
	return func(p *decoder.Pass) error {
		p.Seed = seed
		_, err := adapter.Describe("the seed of WithDropout", seed)
		return err
	}
}

// WithBalanceLoss adds to [Model.Loss] the mean of the layers' balance losses, times router_aux_loss_coef and the
// number of experts that a token takes. It does nothing for a model without experts.
func WithBalanceLoss() ForwardOption {
	return func(p *decoder.Pass) error {
		p.Balance = true
		return nil
	}
}

// WithLossOptions passes options to the [ops.LinearCrossEntropy] of [Model.Loss], such as another reduction.
func WithLossOptions(opts ...ops.LossOption) ForwardOption {
	return func(p *decoder.Pass) error {
		p.LossOptions = append(p.LossOptions, opts...)
		return nil
	}
}

// Logits adds the model to the graph of ids, which is integers of shape [batch, seq].
// It returns the scores for the token after each, as [batch, seq, vocabulary].
func (m *Model) Logits(ids *Node, opts ...ForwardOption) (*Node, error) {
	logits, err := m.logits(ids, opts)
	if err != nil {
		return nil, fmt.Errorf("pretrained.Model.Logits: %w", err)
	}
	return logits, nil
}

func (m *Model) logits(ids *Node, opts []ForwardOption) (*Node, error) {
	w, err := m.newWiring(ids, opts)
	if err != nil {
		return nil, err
	}
	w.pass.Balance = false
	hidden, output, err := w.hidden(ids)
	if err != nil {
		return nil, err
	}
	head := nn.Sequential{output}
	if w.LogitCap != 0 {
		head = append(head, nn.Scale{Factor: 1 / w.LogitCap}, nn.Tanh{}, nn.Scale{Factor: w.LogitCap})
	}
	if w.pass.Head != nil {
		return w.pass.Head(hidden, head)
	}
	return head.Forward(hidden)
}

// Hidden returns the last hidden states, as [batch, seq, width], and the layer that makes [Model.Logits] of them. It is for
// other losses that hold no logits, such as [nn.LinearDivergenceLoss]. A model that caps its logits has no such layer, which is an error.
func (m *Model) Hidden(ids *Node, opts ...ForwardOption) (*Node, *nn.Linear, error) {
	hidden, output, err := m.uncappedHidden(ids, opts)
	if err != nil {
		return nil, nil, fmt.Errorf("pretrained.Model.Hidden: %w", err)
	}
	return hidden, output, nil
}

func (m *Model) uncappedHidden(ids *Node, opts []ForwardOption) (*Node, *nn.Linear, error) {
	w, err := m.newWiring(ids, opts)
	if err != nil {
		return nil, nil, err
	}
	if w.LogitCap != 0 {
		return nil, nil, fmt.Errorf("final_logit_softcapping is %v, so the logits are not linear in the states; use Logits", w.LogitCap)
	}
	w.pass.Balance = false
	return w.hidden(ids)
}

// Loss is the mean cross-entropy of [Model.Logits], which it never holds. targets has the shape of ids. Each is the token
// that follows that id, or −100 for none: unlike transformers' labels, they are shifted already.
func (m *Model) Loss(ids, targets *Node, opts ...ForwardOption) (*Node, error) {
	loss, err := m.loss(ids, targets, opts)
	if err != nil {
		return nil, fmt.Errorf("pretrained.Model.Loss: %w", err)
	}
	return loss, nil
}

func (m *Model) loss(ids, targets *Node, opts []ForwardOption) (*Node, error) {
	w, err := m.newWiring(ids, opts)
	if err == nil {
		err = checkLike("targets", targets, ids)
	}
	if err != nil {
		return nil, err
	}
	hidden, head, err := w.hidden(ids)
	if err != nil {
		return nil, err
	}
	lossOptions := w.pass.LossOptions
	if w.LogitCap != 0 {
		lossOptions = append(lossOptions, ops.WithSoftCap(w.LogitCap))
	}
	loss, err := nn.LinearCrossEntropyLoss{Output: head, Labels: targets, Options: lossOptions}.Forward(hidden)
	if err != nil {
		return nil, err
	}
	return w.addBalanceLoss(loss)
}

func (m *Model) newWiring(ids *Node, opts []ForwardOption) (*wiring, error) {
	if err := m.check(); err != nil {
		return nil, err
	}
	in, err := adapter.Describe("ids", ids)
	if err != nil {
		return nil, err
	}
	if !in.IsIndex() || len(in.Shape) != 2 {
		return nil, fmt.Errorf("ids is %v %v; want integers of shape [batch seq]", in.Dtype, []int(in.Shape))
	}
	pass := &decoder.Pass{Dtype: m.dtype}
	if err := option.Apply(pass, opts); err != nil {
		return nil, err
	}
	if pass.Documents != nil {
		if err := checkLike("the ids of WithDocuments", pass.Documents, ids); err != nil {
			return nil, err
		}
	}
	if (pass.Dtype == tensor.Float64) != (m.dtype == tensor.Float64) {
		return nil, fmt.Errorf("weights of %v cannot compute in %v; load them WithDtype of that", m.dtype, pass.Dtype)
	}
	return &wiring{settings: m.settings, model: m, pass: pass}, m.fits(pass.Adapter)
}

func checkLike(name string, n, ids *Node) error {
	in, err := adapter.Describe(name, n)
	if err == nil && (!in.IsIndex() || !slices.Equal(in.Shape, ids.Shape())) {
		return fmt.Errorf("%s is %v %v; want integers of shape %v, as ids is", name, in.Dtype, []int(in.Shape), []int(ids.Shape()))
	}
	return err
}

// hidden returns the last hidden states, and the output layer.
func (w *wiring) hidden(ids *Node) (*Node, *nn.Linear, error) {
	body, head := w.network()
	if w.err != nil {
		return nil, nil, w.err
	}
	hidden, err := body.Forward(ids)
	return hidden, head, err
}

package finetune

import (
	"errors"
	"slices"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// A lossGraph computes the mean loss of a batch.
type lossGraph struct {
	ids, targets    *gorgonia.Node
	documents, seed *gorgonia.Node // nil where they are not needed
	loss            *gorgonia.Node
	trained         []gorgonia.ValueGrad
	vm              *machine.Machine
}

func (s *session) newLossGraph(training bool) (l *lossGraph, err error) {
	g := gorgonia.NewGraph()
	rows := min(s.Batch, kernel.CeilDiv(s.data.rowsPerStep, s.ranks.size))
	matrix := func(name string) *gorgonia.Node {
		return gorgonia.NewMatrix(g, tensor.Int, gorgonia.WithShape(rows, s.data.length), gorgonia.WithName(name))
	}
	l = &lossGraph{ids: matrix("ids"), targets: matrix("targets")}
	opts := []pretrained.ForwardOption{pretrained.WithComputeDtype(s.Dtype), pretrained.WithAdapter(s.adapter)}
	if !s.NoPacking {
		l.documents = matrix("documents")
		opts = append(opts, pretrained.WithDocuments(l.documents))
	}
	if training && s.Dropout > 0 {
		l.seed = gorgonia.NewScalar(g, tensor.Int, gorgonia.WithName("seed"))
		opts = append(opts, pretrained.WithDropout(l.seed))
	}
	if l.loss, err = s.model.Loss(l.ids, l.targets, opts...); err != nil {
		return nil, err
	}
	if training {
		if err := s.differentiate(l); err != nil {
			return nil, err
		}
	}
	if l.vm, err = s.compile(g); err != nil {
		return nil, err
	}
	return l, nil
}

func (s *session) differentiate(l *lossGraph) (err error) {
	cost, trained := l.loss, s.saved.Params.Nodes(l.loss.Graph())
	if s.saved.Scaler != nil {
		if cost, err = s.saved.Scaler.Scale(cost); err != nil {
			return err
		}
	}
	l.trained = gorgonia.NodesToValueGrads(trained)
	_, err = gorgonia.Grad(cost, trained...)
	return err
}

func (s *session) compile(g *gorgonia.ExprGraph) (*machine.Machine, error) {
	var config machine.Config
	if s.MemoryLimit > 0 {
		config.MemoryLimit = &s.MemoryLimit
	}
	if s.Device == nil {
		return machine.New(machine.NewHost(), g, config)
	}
	config.Keep = s.model.Params().Nodes(g)
	if s.adapter != nil {
		config.Keep = append(config.Keep, s.adapter.Params().Nodes(g)...)
	}
	return machine.New(machine.DeviceOf(s.Device), g, config)
}

func (l *lossGraph) rows() int { return l.ids.Shape()[0] }

// bind sets the inputs. There may be too few rows for a batch.
func (l *lossGraph) bind(batch []row) error {
	shape := l.ids.Shape()
	ids, targets, documents := make([]int, shape.TotalSize()), make([]int, shape.TotalSize()), make([]int, shape.TotalSize())
	for i := range l.rows() {
		var r row
		if i < len(batch) {
			r = batch[i]
		}
		from, to := i*shape[1], (i+1)*shape[1]
		r.write(ids[from:to], targets[from:to], documents[from:to])
	}
	let := func(n *gorgonia.Node, values []int) error {
		if n == nil {
			return nil
		}
		return gorgonia.Let(n, tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values)))
	}
	return errors.Join(let(l.ids, ids), let(l.targets, targets), let(l.documents, documents))
}

// sum returns the last run's loss, added up over the targets of its batch.
func (l *lossGraph) sum(batch []row) float64 {
	return float64(l.loss.Value().Data().(float32)) * float64(slices.Concat(batch...).targets())
}

package op

import (
	"errors"
	"fmt"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/linearloss"
)

// The output of a cross-entropy is the kernel's state. After that come, if they are
// wanted, the number of kept rows, the rows' entropies and their likeliest classes.

func (o Loss) checkPredictions(l *loss) error {
	const mostClasses = 1 << 24 // which float32 counts exactly
	switch {
	case !o.Predictions:
		return nil
	case l.SharesClasses:
		return errors.New("WithPredictions needs whole rows, and the classes are cut")
	case l.Classes > mostClasses:
		return fmt.Errorf("there are %d classes; WithPredictions takes at most %d", l.Classes, mostClasses)
	default:
		return nil
	}
}

// extras are the results that lie after the state.
func (l *loss) extras() (results []adapter.Result) {
	at := l.StateLen()
	if l.parts {
		results = append(results, statistic(at, nil))
	}
	if l.predictions {
		results = append(results, statistic(at+1, l.rows), statistic(at+1+l.Rows, l.rows))
	}
	return results
}

// extrasIn finds them in the output. Those that are not wanted are absent.
func (l *loss) extrasIn(out kernel.Buffer) linearloss.CrossEntropy {
	var buffers [3]kernel.Buffer
	for i, r := range l.extras() {
		buffers[i] = r.In(out)
	}
	return linearloss.CrossEntropy{Kept: buffers[0], Entropy: buffers[1], Class: buffers[2]}
}

// shape is that of the output.
func (l *loss) shape() tensor.Shape {
	n := l.StateLen()
	for _, r := range l.extras() {
		n += kernel.Product(r.Shape)
	}
	return tensor.Shape{n}
}

// results are the loss, and then its parts in the order that [Loss] gives.
func (l *loss) results(factor float64) []adapter.Result {
	results := []adapter.Result{l.result(factor)}
	if l.parts {
		results = append(results, statistic(l.locate(kernel.RowZLoss, kernel.TotalZLoss)), statistic(l.PlaneAt(kernel.RowLSE), l.rows))
	}
	return append(results, l.extras()...)
}

// PredictedClasses turns the last result of a loss with predictions into int32 indices.
type PredictedClasses struct{}

func (PredictedClasses) Name() string { return "op.PredictedClasses" }

func (PredictedClasses) Define(in adapter.Operands) (adapter.Def, error) {
	classes, err := in.Float(0, "classes")
	return adapter.Def{
		Dtype: tensor.Int32, Shape: classes.Shape,
		Forward: func(a adapter.Args) kernel.Call { return kernel.PredictedClasses{Class: a.In[0], Indices: a.Out} },
	}, err
}

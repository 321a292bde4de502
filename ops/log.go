package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Log returns the natural logarithm of each element.
//
// If x is the result of [SoftMax], [SoftMin] or [ScaledSoftMax], or a [Reshape], [Slice], [Gather] or [Detach]
// of one, Log works from the scores. It and its gradient then stay finite where a probability underflows.
func Log(x *Node) (*Node, error) {
	if x != nil && hasLog(x) {
		return logFromScores(x)
	}
	return adapter.ApplyOp(op.Log{}, x)
}

func hasLog(x *Node) bool {
	if op.Selects(adapter.OpOf(x)) {
		return hasLog(native.Children(x)[0])
	}
	return adapter.LogOf(x) != nil
}

func logFromScores(x *Node) (*Node, error) {
	inputs, _ := adapter.Inputs(x, native.Children(x))
	if log := adapter.LogOf(x); log != nil {
		return adapter.ApplyInstead(x, log.Name(), log, inputs...)
	}
	logs, err := logFromScores(inputs[0])
	if err != nil {
		return nil, err
	}
	selection := adapter.OpOf(x)
	return adapter.ApplyInstead(x, selection.Name(), selection, append([]*Node{logs}, inputs[1:]...)...)
}

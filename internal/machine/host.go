package machine

import (
	"errors"
	"fmt"
	"log/slog"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/native"
	"github.com/fusegrad/fusegrad/internal/value"
)

// onHost runs an op that has no device kernel on copies of its operands.
func (c *compiler) onHost(n *Node) func(reads, writes []kernel.Buffer) error {
	op, children := n.Op(), native.Children(n)
	if kind := fmt.Sprintf("%T", native.Op(n)); !c.warned[kind] && !c.device.isHost() {
		c.warned[kind] = true
		slog.Warn("fusegrad: an op has no device kernel, so it runs on the host through a copy", "op", op.String(), "type", kind)
	}
	if trainable, ok := op.(gorgonia.TrainModeOp); ok {
		_ = trainable.SetTraining(true) // as Gorgonia's machines do, error and all
	}
	return func(reads, writes []kernel.Buffer) (err error) {
		operands := make([]gorgonia.Value, len(reads))
		for i, child := range children {
			if operands[i], err = c.device.download(value.SpecOf(child), reads[i]); err != nil {
				return err
			}
		}
		v, err := op.Do(operands...)
		if err != nil {
			return err
		}
		host, err := value.SpecOf(n).Read(v, new(kernel.Buffer))
		if err != nil {
			return fmt.Errorf("the result %w", err)
		}
		return c.device.Upload(writes[0], host)
	}
}

// orNatively leaves a native op to Gorgonia if the CPU back end has no kernel for it.
func (c *compiler) orNatively(n *Node, run func(reads, writes []kernel.Buffer) error) func(reads, writes []kernel.Buffer) error {
	natively := c.onHost(n)
	return func(reads, writes []kernel.Buffer) error {
		err := run(reads, writes)
		switch {
		case !errors.Is(err, errors.ErrUnsupported):
			return err
		case native.FailsOnHalf(n):
			return native.NeedsCast(n)
		default:
			return natively(reads, writes[len(writes)-1:])
		}
	}
}

// sizeOf is the value of a SizeOf node, which the shapes settle in advance.
func sizeOf(n *Node) (gorgonia.Value, error) {
	size := 1
	if shape := native.Children(n)[0].Shape(); len(shape) > 0 {
		size = shape[native.Int(n, "axis")]
	}
	switch spec := value.SpecOf(n); {
	case spec.Type().IsFloat():
		host := spec.NewHost()
		host.SetFloat(0, float64(size))
		return spec.Wrap(host), nil
	case spec.Dtype == gorgonia.Int:
		return gorgonia.NewI(size), nil
	default:
		return nil, fmt.Errorf("%s: the size of a %v tensor is not supported", n.Name(), spec.Dtype)
	}
}

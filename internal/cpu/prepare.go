package cpu

import "github.com/fusegrad/fusegrad/internal/kernel"

// Prepare implements kernel.Preparer. Only a formula has a plan that is worth keeping. Any other
// is a few divisions by the number of workers, which may change between runs: so the task makes
// it as Run does. Once scratch memory is warm, neither allocates, unless a Procedure does so itself.
func (b Backend) Prepare(op string, call kernel.Call) (kernel.Task, error) {
	switch c := call.(type) {
	case kernel.Map:
		return prepareMap(c)
	case kernel.Sequence:
		return c.PrepareOn(b, op)
	default:
		return func() error { return b.Run(op, call) }, nil
	}
}

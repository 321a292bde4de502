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
		return b.prepareSequence(op, c)
	default:
		return func() error { return b.Run(op, call) }, nil
	}
}

func (b Backend) prepareSequence(op string, calls kernel.Sequence) (kernel.Task, error) {
	tasks := make([]kernel.Task, len(calls))
	for i, call := range calls {
		task, err := b.Prepare(op, call)
		if err != nil {
			return nil, err
		}
		tasks[i] = task
	}
	return func() error {
		for _, task := range tasks {
			if err := task(); err != nil {
				return err
			}
		}
		return nil
	}, nil
}

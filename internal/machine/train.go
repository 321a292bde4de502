package machine

import (
	"errors"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

// Train is RunAll and then solver.Step(model). If it can, it queues the step behind the run, and waits once for both.
func (m *Machine) Train(solver gorgonia.Solver, model []gorgonia.ValueGrad) error {
	if solver == nil {
		return errors.New("the solver to train with is nil")
	}
	update := m.updateAhead(solver, model)
	if update == nil {
		if err := m.RunAll(); err != nil {
			return err
		}
		return solver.Step(model)
	}
	err := m.run(func() error {
		if err := m.runUndeferred(); err != nil {
			return err
		}
		return update.Launch()
	})
	if err != nil {
		return err
	}
	return update.Commit()
}

// updateAhead plans the step before the run, or returns nil. Whatever is wrong with the arguments is left for Step to report.
func (m *Machine) updateAhead(solver gorgonia.Solver, model []gorgonia.ValueGrad) param.Update {
	planner := param.PlannerOf(solver)
	if m.device.isHost() || planner == nil {
		return nil
	}
	params, err := param.ListAhead(model)
	if err != nil {
		return nil
	}
	var stay bool
	err = m.device.Use(func() error {
		stay = !slices.ContainsFunc(params, func(p param.Param) bool { return !m.staysPut(p) })
		return nil
	})
	if err != nil || !stay {
		return nil
	}
	return planner(params)
}

// staysPut reports whether a run leaves p's weights and gradient where they now are, on the device. Before the first, it does not.
func (m *Machine) staysPut(p param.Param) bool {
	weights, _ := p.Weights.(*value.Resident)
	grad, _ := p.Grad.(*value.Resident)
	return p.Node != nil && !p.Borrowed && weights != nil && weights.Home != nil && weights.Device == m.device.Device && m.residents[grad]
}

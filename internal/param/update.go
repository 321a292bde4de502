package param

import "gorgonia.org/gorgonia"

// Update is a solver's step that was planned before the run that gives its gradients.
type Update interface {
	// Launch queues the step behind the run, inside Use of their device. If the run faults, the step changes nothing.
	Launch() error
	// Commit follows a Sync that succeeded. It advances the solver's counts, or gives the error of its Step.
	Commit() error
}

// Planner plans a step on weights and gradients that are all on one device. If it cannot, it returns nil.
type Planner func(params []Param) Update

// PlannerOf returns the planner of a solver, or nil. Package nn sets it. It is no method of the
// solver, since a type that embeds the solver would inherit that, and its own Step would be passed over.
var PlannerOf = func(gorgonia.Solver) Planner { return nil }

package nn

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/internal/cpu"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/param"
	"github.com/fusegrad/fusegrad/internal/value"
)

func init() {
	param.PlannerOf = func(solver gorgonia.Solver) param.Planner {
		if o, _ := solver.(*AdamW); o != nil {
			return o.planAhead
		}
		return nil
	}
}

// update is one step of AdamW. As a rule it is one kernel call, which also clips the gradients.
type update struct {
	solver *AdamW
	params []param.Param
	states []*moments
	call   kernel.AdamWStep // with a tensor for each of params
	// together says that the call can be made as it is. Otherwise the host finds the gradients' length.
	together bool
}

// planAhead implements param.Planner.
func (o *AdamW) planAhead(params []param.Param) param.Update {
	if o.check() != nil || !o.goTogether(params) {
		return nil
	}
	u, err := o.newUpdate(params)
	if err != nil {
		return nil
	}
	return queuedUpdate{u}
}

// goTogether reports whether one kernel can take all of params where they lie, and sees all that is clipped.
func (o *AdamW) goTogether(params []param.Param) bool {
	apart := func(p param.Param) bool { return !liesReady(p) || !alike(p, params[0]) }
	return len(params) > 0 && !slices.ContainsFunc(params, apart) && (o.ClipNorm == 0 || len(param.Sharded(params)) == 0)
}

// liesReady reports whether p's weights and gradient are packed, and in one kind of memory.
func liesReady(p param.Param) bool {
	if device := param.DeviceOf(p.Weights); device != nil {
		return param.DeviceOf(p.Grad) == device
	}
	return p.Spec.IsPacked(p.Weights) && p.Spec.IsPacked(p.Grad)
}

func alike(p, q param.Param) bool {
	return p.Spec.Dtype == q.Spec.Dtype && param.DeviceOf(p.Weights) == param.DeviceOf(q.Weights)
}

func (o *AdamW) newUpdate(params []param.Param) (*update, error) {
	rate, decays, err := o.rules(params)
	if err != nil {
		return nil, err
	}
	u := &update{solver: o, params: params, together: o.goTogether(params)}
	u.states, err = o.statesOf(params)
	if err != nil {
		return nil, err
	}
	u.call.Tensors = make([]kernel.AdamWTensor, len(params))
	for i, state := range u.states {
		step := float64(state.steps + 1)
		u.call.Tensors[i].AdamW = kernel.AdamW{
			Beta1: o.Beta1, Beta2: o.Beta2, GradScale: 1, Epsilon: o.Epsilon,
			Decay:     1 - rate*decays[i],
			StepSize:  rate / (1 - math.Pow(o.Beta1, step)),
			RootScale: 1 / math.Sqrt(1-math.Pow(o.Beta2, step)),
			M:         state.m.Buffer, V: state.v.Buffer,
		}
	}
	if u.together && o.ClipNorm != 0 {
		u.call.ClipNorm, u.call.Length = o.ClipNorm, kernel.NewHost(kernel.Float64, 1)
	}
	return u, nil
}

func (u *update) run() error {
	if !u.together {
		return u.runApart()
	}
	if err := runWhereReady(&u.call, u.params); err != nil {
		return err
	}
	return u.commit()
}

// commit counts the step, unless the kernel has called it off.
func (u *update) commit() error {
	if u.call.ClipNorm != 0 {
		if err := checkLength(u.call.Length.Float(0)); err != nil {
			return err
		}
	}
	for _, state := range u.states {
		state.steps++
	}
	u.solver.steps++
	return nil
}

func checkLength(length float64) error {
	if !(length < math.Inf(1)) {
		return fmt.Errorf("the gradients have length %v, which cannot be clipped", length)
	}
	return nil
}

// runApart makes a call for each run of parameters that can share one.
func (u *update) runApart() error {
	if err := u.clipOnHost(); err != nil {
		return err
	}
	for start, end := 0, 0; start < len(u.params); start = end {
		first := u.params[start]
		end = start + 1
		for liesReady(first) && end < len(u.params) && liesReady(u.params[end]) && alike(u.params[end], first) {
			end++
		}
		run := runWhereReady
		if !liesReady(first) {
			run = runThroughCopies
		}
		if err := run(&kernel.AdamWStep{Tensors: u.call.Tensors[start:end]}, u.params[start:end]); err != nil {
			return fmt.Errorf("%s: %w", first.Name, err)
		}
	}
	return u.commit()
}

func (u *update) clipOnHost() error {
	if u.solver.ClipNorm == 0 {
		return nil
	}
	length, err := param.GradientNorm(adamWName, u.params)
	if err != nil {
		return err
	}
	for i := range u.call.Tensors {
		u.call.Tensors[i].GradScale = kernel.ClipFactor(u.solver.ClipNorm, length)
	}
	return checkLength(length)
}

// runWhereReady makes the call for parameters that are alike and lie ready. If it clips, it waits for the length.
func runWhereReady(call *kernel.AdamWStep, params []param.Param) error {
	if device := param.DeviceOf(params[0].Weights); device != nil {
		return device.Use(func() error {
			err := launchOnDevice(call, params)
			if call.ClipNorm != 0 {
				err = errors.Join(err, device.Sync())
			}
			return err
		})
	}
	for i, p := range params {
		t := &call.Tensors[i]
		t.W, t.G = p.Spec.Packed(p.Weights), p.Spec.Packed(p.Grad)
	}
	return cpu.Backend{}.Run(adamWName, call)
}

// launchOnDevice is called inside Use. The half copies that are current stay so, whether or not the kernel takes the step.
func launchOnDevice(call *kernel.AdamWStep, params []param.Param) error {
	for i, p := range params {
		t, w, g := &call.Tensors[i], p.Weights.(*value.Resident), p.Grad.(*value.Resident)
		t.W, t.G = w.Buffer, g.Buffer
		if g.Deferred.IsPending() {
			t.G = g.Narrow
		}
		hasHalf := w.Half.IsCurrent(w)
		w.Changed = true
		w.Version++
		if hasHalf {
			t.Half, w.Half.Version = w.Half.Buffer, w.Version
		}
	}
	return param.DeviceOf(params[0].Weights).Run(adamWName, call)
}

// runThroughCopies makes the call for one parameter that is a view, or whose gradient lies elsewhere.
func runThroughCopies(call *kernel.AdamWStep, params []param.Param) error {
	p, t := params[0], &call.Tensors[0]
	grad, err := p.Spec.Fetch(p.Grad)
	if err != nil {
		return err
	}
	device := param.DeviceOf(p.Weights)
	if device == nil {
		return p.Spec.Update(p.Weights, func(w kernel.Buffer) error {
			t.W, t.G = w, grad
			return cpu.Backend{}.Run(adamWName, call)
		})
	}
	return device.Use(func() error {
		staged, err := device.Alloc(grad.Type, grad.Len)
		if err != nil {
			return err
		}
		p.Grad = &value.Resident{Spec: p.Spec, Device: device, Buffer: staged}
		err = device.Upload(staged, grad)
		if err == nil {
			err = launchOnDevice(call, []param.Param{p})
		}
		return errors.Join(err, device.Free(staged))
	})
}

// queuedUpdate implements param.Update.
type queuedUpdate struct{ *update }

func (u queuedUpdate) Launch() error {
	if err := launchOnDevice(&u.call, u.params); err != nil {
		return adamWError(err)
	}
	return nil
}

func (u queuedUpdate) Commit() error {
	if err := u.commit(); err != nil {
		return adamWError(err)
	}
	return nil
}

package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// launchOnLines launches k over lines. plan is the field of args that receives the plan.
func launchOnLines[Args any](d *Device, k lineKernel, lines kernel.Lines, args *Args, plan *partition) error {
	p, err := d.plan(lines, k)
	if err != nil {
		return err
	}
	function := kernelOf(k.source, k.name+"Rows", k.stored)
	if lines.Inner > 1 {
		function.name = k.name + "Columns"
	} else if k.brief && p.brief && p.rounds == 1 {
		function.name = k.name + "BriefRows"
	}
	if layout, team := tinyLayout(lines, k); team > 0 && p.rounds == 1 && p.parts == 1 {
		function.name, p.team, p.grid = k.name+layout, int64(team), oneEach(lines.Outer*team)
		if layout == "BlockRows" {
			p.grid = grid{blocks: lines.Outer, threads: team}
		}
	}
	*plan = p.partition
	if k.gathers && p.parts > 1 && p.cluster == 0 {
		// Each round ends in a launch that saves the parts' states for the next to merge.
		bytes := lines.Count() * int(p.parts) * stateBytes
		states, err := d.workspace(int(p.rounds) * bytes)
		if err != nil {
			return err
		}
		for round := range p.rounds {
			plan.rounds, plan.saved = round+1, states.Device+uint64(round)*uint64(bytes)
			if err := launch(d, function, p.grid, *args); err != nil {
				return err
			}
			plan.merged, plan.merges = plan.saved, p.parts
		}
		plan.rounds, plan.saved = 1, 0
		if !k.emits {
			p.blocks, plan.parts = kernel.CeilDiv(lines.Count(), p.threads/int(p.team)), 1
		}
	}
	return launch(d, function, p.grid, *args)
}

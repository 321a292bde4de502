package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

func (d *Device) route(c kernel.Route) error {
	a := routeArgs{
		tokens: int64(c.Tokens), experts: int64(c.Experts), k: int64(c.K), scores: c.Scores.Device,
		expert: c.Expert.Device, choice: c.Choice.Device, slot: c.Slot.Device, token: c.Token.Device, load: c.Load.Device,
	}
	team := ceilPow2(kernel.CeilDiv(c.Experts, scoresPerLane))
	a.team = int64(team)
	name, g := "chooseByTeam", oneEach(c.Tokens*team)
	if team > warp {
		name, g = "chooseByBlock", grid{blocks: c.Tokens, threads: threadsFor(c.Experts / warp)}
	}
	err := launch(d, kernelOf("route", name, c.Scores.Type), g, a)
	if err != nil || !c.Slot.Present() {
		return err
	}
	return launch(d, kernelOf("route", "order", c.Scores.Type), grid{blocks: c.Experts, threads: threadsFor(c.Slot.Len)}, a)
}

// threadsFor is the size of a block that has a thread for each of n things, if any block can.
func threadsFor(n int) int { return min(kernel.RoundUp(n, warp), maxThreads) }

func (d *Device) expertLoad(c kernel.ExpertLoad) error {
	return launch(d, kernelOf("route", "expertLoad", kernel.Float32), grid{blocks: c.Load.Len, threads: threadsFor(c.Expert.Len)}, routeArgs{
		tokens: int64(c.Padding.Len), k: int64(c.Expert.Len / c.Padding.Len), expert: c.Expert.Device, padding: c.Padding.Device, load: c.Load.Device,
	})
}

func (d *Device) meanWeights(c kernel.MeanWeights) error {
	return launch(d, kernelOf("route", "meanWeights", c.Y.Type), oneBlock, routeArgs{tokens: int64(c.Y.Len), padding: c.Padding.Device, weights: c.Y.Device})
}

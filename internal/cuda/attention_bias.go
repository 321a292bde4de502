package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// mostScoreBytes bounds the gradient of the scores that is held for a bias, unless that of the fewest heads of a launch is larger.
const mostScoreBytes = 256 << 20

// biasRoom is the memory in which a bias's gradient is summed, for so many heads at a time.
// Without dScores, those heads each have a part of the result to themselves, and add to that.
type biasRoom struct {
	heads                 int
	dScores, sums, result kernel.Buffer
}

func (p *attentionPass) takeBiasRoom(s *kernel.Scratch) {
	c := &p.call
	p.bias = biasRoom{result: p.widened(c.DBias), heads: p.headsThatAddDirectly()}
	p.before = append(p.before, kernel.Fill{Dst: p.bias.result})
	if p.bias.heads > 0 {
		return
	}
	wide, each, together := c.Saved.Type, c.Queries*c.Keys, 1
	if p.pipeline != nil {
		together = c.Heads / c.KeyHeads
	}
	heads := min(max(mostScoreBytes/wide.Size()/each/together, 1)*together, c.Batch*c.Heads)
	p.bias.heads, p.bias.dScores, p.bias.sums = heads, s.Take(wide, heads*each), s.Take(wide, heads*max(c.Queries, c.Keys))
}

// headsThatAddDirectly is 0 unless the bias has an element for each score of a whole batch, or of an entry that can keep the card busy.
func (p *attentionPass) headsThatAddDirectly() int {
	c := &p.call
	each, pieces := c.Queries*c.Keys, c.KeyHeads*kernel.CeilDiv(c.Keys, pipelineKeyRows)
	switch {
	case p.pipeline == nil:
	case c.DBias.Len == c.Batch*c.Heads*each:
		return c.Batch * c.Heads
	case int(p.args.bias.perHead) == each && 2*pieces >= p.multiprocessors:
		return c.Heads
	}
	return 0
}

// biasGrad sums the gradient of the scores, which differentiate gives for a few heads of queries at a time.
func (p *attentionPass) biasGrad(differentiate func(attentionArgs) error) error {
	a, r := p.args.owning(false), p.bias
	for all := a.headCount; a.firstHead < all; a.firstHead += a.headCount {
		a.headCount = min(int64(r.heads), all-a.firstHead)
		var err error
		if r.dScores.Present() {
			err = p.sumThroughScores(a, differentiate)
		} else {
			a.dScores = r.result.Device
			err = differentiate(a)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *attentionPass) sumThroughScores(a attentionArgs, differentiate func(attentionArgs) error) error {
	dScores := p.bias.dScores.Slice(0, int(a.headCount*a.queries*a.keys))
	a.dScores = dScores.Device
	if err := p.Run("", kernel.Fill{Dst: dScores}); err != nil {
		return err
	}
	if err := differentiate(a); err != nil {
		return err
	}
	terms, err := p.sumLikeBias(a, dScores, p.bias.sums)
	if err != nil {
		return err
	}
	each := int64(terms.Len) / a.headCount
	return launch(p.Device, p.step("addToBiasGrad"), oneEach(int(each)), parameterGradArgs{attention: a, grad: p.bias.result.Device, terms: terms.Device, termsEach: each})
}

// sumLikeBias sums each head's scores, into room, over those of queries and keys along which the bias repeats.
func (p *attentionPass) sumLikeBias(a attentionArgs, scores, room kernel.Buffer) (kernel.Buffer, error) {
	lines := kernel.Lines{Outer: int(a.headCount), Length: 1, Inner: 1}
	switch overQueries, overKeys := a.bias.perQuery == 0, a.bias.perKey == 0; {
	case overQueries && overKeys:
		lines.Length = int(a.queries * a.keys)
	case overQueries:
		lines.Length, lines.Inner = int(a.queries), int(a.keys)
	case overKeys:
		lines.Outer, lines.Length = int(a.headCount*a.queries), int(a.keys)
	default:
		return scores, nil
	}
	sums := room.Slice(0, lines.Count())
	return sums, p.reduce(kernel.Reduce{Lines: lines, X: scores, Y: sums})
}

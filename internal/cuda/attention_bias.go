package cuda

import "github.com/fusegrad/fusegrad/internal/kernel"

// mostScoreBytes bounds the gradient of the scores that is held for a bias, unless one head's is larger.
const mostScoreBytes = 256 << 20

// biasRoom is the memory in which a bias's gradient is summed, for so many heads at a time.
type biasRoom struct {
	heads                 int
	dScores, sums, result kernel.Buffer
}

func (s *attentionStaging) takeBiasRoom() biasRoom {
	c := &s.call
	wide, each := c.Saved.Type, c.Queries*c.Keys
	r := biasRoom{heads: min(max(mostScoreBytes/wide.Size()/each, 1), c.Batch*c.Heads), result: s.widened(c.DBias)}
	r.dScores, r.sums = s.take(wide, r.heads*each), s.take(wide, r.heads*max(c.Queries, c.Keys))
	s.before = append(s.before, kernel.Fill{Dst: r.result})
	return r
}

// queryAndBiasGrads has the kernel of the queries' gradient write that of the scores too, a few heads at a time.
func (p *attentionPass) queryAndBiasGrads(r biasRoom) error {
	a := p.args.owning(false)
	a.dScores = r.dScores.Device
	for all := a.headCount; a.firstHead < all; a.firstHead += a.headCount {
		a.headCount = min(int64(r.heads), all-a.firstHead)
		dScores := r.dScores.Slice(0, int(a.headCount*a.queries*a.keys))
		if err := p.Run("", kernel.Fill{Dst: dScores}); err != nil {
			return err
		}
		if err := p.queryGrads(a); err != nil {
			return err
		}
		terms, err := p.sumLikeBias(a, dScores, r.sums)
		if err != nil {
			return err
		}
		each := int64(terms.Len) / a.headCount
		err = launch(p.Device, p.step("addToBiasGrad"), oneEach(int(each)), parameterGradArgs{attention: a, grad: r.result.Device, terms: terms.Device, termsEach: each})
		if err != nil {
			return err
		}
	}
	return nil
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

package cuda

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// cachePlan is the launch of the attention of a kernel.CachedAttention, and the workspace that it needs.
type cachePlan struct {
	args   cacheArgs
	kernel kernelName
	grid
	recordBytes, arrivalBytes int
}

// cacheKernels are those of cache80.cu, by the widest head that each takes.
var cacheKernels = []struct {
	name        string
	dim, stages int
}{{"attend64", 64, cacheStages64}, {"attend128", 128, cacheStages128}, {"attend256", 256, cacheStages256}}

// warpQueries is how many rows of queries each spanWarps warps have on tensor cores.
const warpQueries = 16

func (d *Device) cachedAttention(op string, c kernel.CachedAttention) error {
	p := d.planCache(op, c)
	if err := d.cutWorkspace(p.layOut); err != nil {
		return err
	}
	g := grid{blocks: c.Batch * c.Length, threads: threadsFor(c.KeyHeads * c.Dim)}
	if err := launchOverlapping(d, kernelOf("cache", "storeTokens", c.Q.Type), g, p.args); err != nil {
		return err
	}
	return p.attend(d)
}

// layOut takes the workspace.
func (p *cachePlan) layOut(s *kernel.Scratch) {
	p.args.records = s.Take(kernel.Uint8, p.recordBytes).Device
	p.args.arrivals = s.Take(kernel.Uint8, p.arrivalBytes).Device
}

// attend must follow the kernel that has stored the keys and values.
func (p *cachePlan) attend(d *Device) error {
	return launchOverlapping(d, p.kernel, p.grid, p.args)
}

// planCache chooses the kernel by the types and the heads alone. The tokens only decide which block does what.
func (d *Device) planCache(op string, c kernel.CachedAttention) cachePlan {
	tokens, stored := c.Batch*c.Length, c.Out.Type
	p := cachePlan{args: d.newCacheArgs(op, c), kernel: kernelOf("cache", "attendSingly", stored)}
	p.grid = grid{blocks: tokens * c.Heads, threads: spanWarps * warp}
	if name, g, ok := d.cacheOnTensorCores(c); ok {
		p.kernel, p.grid, p.args.tokenBlocks = kernelOf("cache80", name, stored), g, int64(g.blocks/c.KeyHeads)
	}
	spans := mostSpans(c)
	p.blocksY = min(spans, kernel.CeilDiv(2*d.multiprocessors, p.blocks))
	if p.blocksY == 1 {
		spans = min(spans, 2)
	}
	p.blocks++ // for the check
	p.args.recordsEach = int64(spans)
	p.recordBytes = tokens * c.Heads * spans * (c.Dim + c.Dim%2 + recordExtra) * stored.Compute().Size()
	p.arrivalBytes = tokens * c.Heads * kernel.Int32.Size()
	return p
}

// mostSpans bounds those of a run. A window may begin within one, and moves on from token to token.
func mostSpans(c kernel.CachedAttention) int {
	seen := c.PagesEach * kernel.PageSize
	if c.Window > 0 && c.Window < seen {
		return spansOf(c.Window) + 2
	}
	return spansOf(seen)
}

func spansOf(positions int) int {
	return max(min(kernel.CeilDiv(positions, shortestSpan), usualSpans), kernel.CeilDiv(positions, longestSpan))
}

// tokenBlocks is how many blocks the tokens are dealt out to. A prompt's runs
// begin at even steps, and so fall evenly on a number that has no factor in common with those.
func tokenBlocks(tokens, longestRun, enough int) int {
	blocks := max(kernel.CeilDiv(tokens, longestRun), enough)
	for !coprime(blocks, longestRun) {
		blocks++
	}
	return min(blocks, tokens)
}

func coprime(a, b int) bool {
	for b != 0 {
		a, b = b, a%b
	}
	return a == 1
}

func (l limits) cacheOnTensorCores(c kernel.CachedAttention) (name string, g grid, ok bool) {
	const vector, manyTokens = 8, 64
	aligned := (c.Q.Device|c.Out.Device|c.Cache.Device)%vectorBytes == 0 && c.Dim%vector == 0
	if l.computeMajor < 8 || !c.Out.Type.IsHalf() || c.Cache.Type != c.Out.Type || !aligned || c.Heads/c.KeyHeads > warpQueries {
		return "", g, false
	}
	k := cacheKernels[0]
	for i := 1; k.dim < c.Dim; i++ {
		k = cacheKernels[i]
	}
	g = grid{threads: spanWarps * warp, mayShare: true}
	g.shared = k.stages * 2 * kernel.PageSize * k.dim * c.Cache.Type.Size()
	// Most of many tokens are a prompt's, of which twice as many then share each page.
	// Their records take the place of the pages, and must fit there.
	if c.Batch*c.Length > manyTokens && 2*spanWarps*warpQueries*(c.Dim+recordExtra)*kernel.Float32.Size() <= g.shared {
		g.threads *= 2
	}
	longestRun := g.threads / (spanWarps * warp) * warpQueries / (c.Heads / c.KeyHeads)
	g.blocks = c.KeyHeads * tokenBlocks(c.Batch*c.Length, longestRun, kernel.CeilDiv(2*l.multiprocessors, c.KeyHeads))
	return k.name, g, g.shared <= l.sharedPerBlock-staticShared
}

func (d *Device) newCacheArgs(op string, c kernel.CachedAttention) cacheArgs {
	positions := min(c.PagesEach*kernel.PageSize, math.MaxInt32-2*longestSpan) // the kernels count them in 32 bits
	a := cacheArgs{
		tokens: int64(c.Batch * c.Length), length: int64(c.Length), heads: int64(c.Heads), keyHeads: int64(c.KeyHeads), dim: int64(c.Dim),
		window: int64(c.Window), scale: c.Scale, cap: c.Cap,
		sequenceCount: int64(c.SequenceCount()), positionCount: int64(positions), pagesEach: int64(c.PagesEach), cachePages: int64(c.CachePages()),
		positions: indicesOf(c.Positions), sequences: indicesOf(c.Sequences), pages: indicesOf(c.Pages),
		q: c.Q.Device, k: c.K.Device, v: c.V.Device, out: c.Out.Device,
		cache: c.Cache.Device, cacheType: int64(c.Cache.Type), sinks: c.Sinks.Device, sinksType: int64(c.Sinks.Type),
	}
	a.fault, a.badSequence = d.faults.expectIndex(op, "sequence", c.SequenceCount())
	_, a.badPosition = d.faults.expectIndex(op, "position", positions)
	a.badPage = d.faults.expect(op, func(entry, page int64) error {
		return c.PageError(page, int(entry)/c.PagesEach, int(entry)%c.PagesEach)
	})
	return a
}

package cuda

import (
	"slices"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// thinKernel is as in thin.cu.
type thinKernel struct {
	name          string
	groups, slabs int
}

// thinKernels go by the panels that they take along the rows, and across them.
var thinKernels = map[[2]int]thinKernel{
	{1, 0}: {"along1Across0", 4, 2}, {2, 0}: {"along2Across0", 4, 2}, {3, 0}: {"along3Across0", 4, 2},
	{0, 1}: {"along0Across1", 2, 4}, {0, 2}: {"along0Across2", 2, 4}, {0, 3}: {"along0Across3", 2, 3},
	{1, 1}: {"along1Across1", 2, 4}, {2, 2}: {"along2Across2", 2, 2},
}

// takesThin leaves higher ranks to cuBLAS, since each few panels take another read of X.
func (l limits) takesThin(c kernel.ThinProducts) bool {
	const fewestRows, narrowest, longest, highestRank, vector = 256, 128, 1 << 22, 2 * panelRank, vectorBytes / 2
	return l.computeMajor >= 8 && c.X.Type.IsHalf() && c.Rows >= fewestRows && c.Width >= narrowest && c.Rows%4 == 0 && c.Width%vector == 0 &&
		c.Rows|c.Width < longest && !slices.ContainsFunc(c.Products, func(p kernel.ThinProduct) bool { return p.Rank > highestRank || p.Rank%2 != 0 })
}

func (d *Device) thinProducts(c kernel.ThinProducts) error {
	along, across := panelsOf(c)
	for len(along)+len(across) > 0 {
		counts := [2]int{min(len(along), 3), min(len(across), 3)}
		if each := min(counts[0], counts[1], 2); each > 0 {
			counts = [2]int{each, each}
		}
		if err := d.multiplyPanels(c, along[:counts[0]], across[:counts[1]]); err != nil {
			return err
		}
		along, across = along[counts[0]:], across[counts[1]:]
	}
	return nil
}

func panelsOf(c kernel.ThinProducts) (along, across []panel) {
	for _, p := range c.Products {
		byRank, byColumn := [2]int64{1, int64(p.Rank)}, [2]int64{int64(c.Width), 1}
		whole, list := panel{length: int64(c.Rows), factorStrides: byRank, outStrides: byRank, scale: p.Scale}, &along
		if p.Across {
			whole.length, list = int64(c.Width), &across
		}
		if p.Transposed && p.Across {
			whole.outStrides = byColumn
		} else if p.Transposed {
			whole.factorStrides = byColumn
		}
		for first := 0; first < p.Rank; first += panelRank {
			part := whole
			part.rank = int64(min(panelRank, p.Rank-first))
			part.factor, part.out = p.Factor.From(first*int(whole.factorStrides[0])).Device, p.Out.From(first*int(whole.outStrides[0])).Device
			*list = append(*list, part)
		}
	}
	return along, across
}

// multiplyPanels gives each SM one block.
func (d *Device) multiplyPanels(c kernel.ThinProducts, along, across []panel) error {
	const slabRows, groupColumns, padding, placesTogether, partsPerThread = 16, 32, 4, 16, 8
	k, floatBytes := thinKernels[[2]int{len(along), len(across)}], kernel.Float32.Size()
	g := grid{
		blocks: kernel.CeilDiv(c.Width, thinWarps*k.groups*groupColumns), threads: thinWarps * warp,
		shared: thinWarps * len(along) * panelRank * (k.slabs*slabRows + padding) * floatBytes, mayShare: true,
	}
	rowsPerBlock := kernel.CeilDiv(c.Rows, max(d.multiprocessors/g.blocks, 1)*slabRows) * slabRows
	rowsPerBlock = max(rowsPerBlock, k.slabs*slabRows)
	g.blocksY = kernel.CeilDiv(c.Rows, rowsPerBlock)

	a := thinArgs{x: c.X.Device, rows: int64(c.Rows), width: int64(c.Width), rowsPerBlock: int64(rowsPerBlock)}
	panels := append(append(a.panels[:0], along...), across...)
	bytes, threads := 0, 0
	for i := range panels {
		p := &panels[i]
		p.parts, p.partials = int64(g.blocks), uint64(bytes)
		if i >= len(along) {
			p.parts = int64(g.blocksY)
		}
		sharers := min(ceilPow2(kernel.CeilDiv(int(p.parts), partsPerThread)), warp)
		p.sharers = int64(sharers)
		bytes += int(p.parts*p.length) * panelRank * floatBytes
		threads = max(threads, kernel.RoundUp(int(p.length), placesTogether)/4*panelRank*sharers)
	}
	work, err := d.workspace(bytes)
	if err != nil {
		return err
	}
	for i := range panels {
		panels[i].partials += work.Device
	}
	if err := launch(d, kernelOf("thin", k.name, c.X.Type), g, a); err != nil {
		return err
	}
	g = oneEach(threads)
	g.blocksY = len(panels)
	return launch(d, kernelOf("thin", "sumPanels", c.X.Type), g, a)
}

package cuda

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// tiledMask is the layout of masktiles.cuh for some masks. The zero tiledMask is for none.
type tiledMask struct {
	maskTiles
	tileBytes int
}

// masksInTiles lays out what is visible, and the sum of what is added.
func masksInTiles(c *kernel.AttentionArgs, backward bool) (visible, terms tiledMask) {
	const visibleBytes = 2 * warpGroup * 8 // a Chosen for each thread
	m := &c.Masks
	if m.Hide.Present() {
		visible = tiledMask{tilesOver(c, backward, m.Hide), visibleBytes}
	}
	if !m.Adds() {
		return visible, terms
	}
	t, columns := cmp.Or(m.Add.Type, m.Bias.Type), maskTileKeys
	if m.Add.Present() && m.Bias.Present() {
		t = kernel.Float32
	}
	if backward {
		columns = maskTileQueries
	}
	terms = tiledMask{tilesOver(c, backward, m.Add, m.Bias), maskTileRows * columns * t.Size()}
	terms.typ = int64(t)
	return visible, terms
}

// tilesOver covers the axes along which any of some masks varies.
func tilesOver(c *kernel.AttentionArgs, backward bool, masks ...kernel.Mask) maskTiles {
	batch, heads, queries, keys := 1, 1, 1, 1
	widen := func(size *int, stride int64, full int) {
		if stride != 0 {
			*size = full
		}
	}
	for _, m := range masks {
		strides := scoreMaskOf(m, c)
		widen(&batch, strides.perBatch, c.Batch)
		widen(&heads, strides.perHead, c.Heads)
		widen(&queries, strides.perQuery, c.Queries)
		widen(&keys, strides.perKey, c.Keys)
	}
	rows, columns := kernel.CeilDiv(queries, maskTileRows), kernel.CeilDiv(keys, maskTileKeys)
	if backward {
		rows, columns = kernel.CeilDiv(keys, maskTileRows), kernel.CeilDiv(queries, maskTileQueries)
	}
	return maskTiles{batch: int64(batch), heads: int64(heads), rows: int64(rows), columns: int64(columns)}
}

func (m maskTiles) count() int { return int(m.batch * m.heads * m.rows * m.columns) }

func (m tiledMask) bytes() int { return m.count() * m.tileBytes }

func (m tiledMask) take(s *kernel.Scratch) maskTiles {
	m.data, m.kinds = s.Take(kernel.Uint8, m.bytes()).Device, s.Take(kernel.Uint8, m.count()).Device
	return m.maskTiles
}

// tileMasks fills the tiles for the Forward or the Backward pass.
func (p *attentionPass) tileMasks(pass string) error {
	fill := func(name string, tiles maskTiles) error {
		if tiles.count() == 0 {
			return nil
		}
		g := grid{blocks: tiles.count(), threads: 2 * warpGroup}
		return launch(p.Device, kernelOf("masktiles", name+pass, p.stored), g, maskTilesArgs{attention: p.args, tiles: tiles})
	}
	if err := fill("visible", p.pipeline.visible); err != nil {
		return err
	}
	return fill("terms", p.pipeline.terms)
}

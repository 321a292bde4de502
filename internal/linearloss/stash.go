package linearloss

import "github.com/fusegrad/fusegrad/internal/kernel"

// stash is the gradient of the first classes' logits, which a traversal by rows saves for one by classes.
// It lies tile by tile, as the second reads it: first at the end of the weights' gradient, and then in one tile of scratch memory.
//
// The weights' gradient is written from its beginning, and so does not reach a stashed tile before that tile's turn.
type stash struct {
	heads                 headSet
	inGradient, inScratch int // classes
}

func (s stash) classes() int { return s.inGradient + s.inScratch }

// classesThatGradientsHold is how many classes the weights' gradient of each of some heads has room to stash.
func (p planner) classesThatGradientsHold(heads headSet) int {
	classes := p.Classes
	for i := range p.Heads {
		if heads.has(i) {
			classes = min(classes, p.Classes*p.classBytes(i)/(p.kept*p.Type.Size()))
		}
	}
	return inSteps(classes)
}

// classBytes is the size of one class's row of a head's weights' gradient.
func (p planner) classBytes(head int) int { return p.Heads[head].Hidden * p.Heads[head].Weights.Size() }

// stashOffset is where a class's tile begins in a head's weights' gradient, in bytes.
func (p planner) stashOffset(s stash, head, class int) int {
	end := p.Classes * p.classBytes(head)
	end -= end % (2 * stepOf(s.inGradient)) // aligned, but not below the end of the stashed classes' own rows
	return end - (s.inGradient-class)*p.kept*p.Type.Size()
}

// classesClearOf is how many classes, from some on, can have their weights' gradient written before it reaches their own tile.
func (p planner) classesClearOf(s stash, class int) int {
	classes := s.inGradient
	for i := range p.Heads {
		if s.heads.has(i) {
			classes = min(classes, p.stashOffset(s, i, class)/p.classBytes(i)-class)
		}
	}
	return classes
}

// tilesAcross cuts the classes of a traversal into tiles. It leaves their rows unset.
func (p planner) tilesAcross(w traversal) (tiles []kernel.LossTile) {
	// A tile that is not clear of its own result must be copied first, so it is only as wide as its products need.
	const widestCopied = 8192
	s := w.stash
	if !w.byClasses {
		s = stash{}
	}
	for class := 0; class < p.Classes; class += tiles[len(tiles)-1].Classes {
		classes := evenly(p.Classes-class, w.classes, stepOf(w.classes))
		if class < s.inGradient {
			classes = min(inSteps(max(p.classesClearOf(s, class), min(w.classes, widestCopied))), s.inGradient-class)
		} else if class < s.classes() {
			classes = s.inScratch
		}
		tile := kernel.LossTile{FirstClass: class, Classes: classes, Pitch: pitchOf(classes)}
		if class < s.inGradient {
			tile.Pitch = classes
		}
		tiles = append(tiles, tile)
	}
	return tiles
}

// stashed is a head's part of a tile of the stash, with all the kept rows.
func (r *run) stashed(head int, t kernel.LossTile) kernel.Buffer {
	if t.FirstClass >= r.stash.inGradient {
		return r.heads[head].stashed
	}
	bytes := r.Heads[head].DW.As(kernel.Uint8).From(r.planner.stashOffset(r.stash, head, t.FirstClass))
	return bytes.As(r.Sizes.Type).Slice(0, r.kept*t.Pitch)
}

// addToStash copies the gradient of a tile of whole rows to the tiles of the last traversal.
func (h headTile) addToStash() {
	r := h.r
	for _, t := range r.tiles[len(r.tiles)-1] {
		if t.FirstClass >= r.stash.classes() {
			return
		}
		r.do(kernel.StridedCopy{
			Shape: []int{h.Rows, t.Classes}, SrcStrides: []int{h.Pitch, 1}, DstStrides: []int{t.Pitch, 1},
			Src: h.logits.From(t.FirstClass), Dst: r.stashed(h.head, t).From(h.FirstRow * t.Pitch),
		})
	}
}

// fromStash is the gradient of the tile's logits, where the weights' gradient will not overwrite it.
func (h headTile) fromStash() kernel.Buffer {
	r, stashed := h.r, h.r.stashed(h.head, h.LossTile)
	if h.FirstClass >= r.stash.inGradient || h.Classes <= r.planner.classesClearOf(r.stash, h.FirstClass) {
		return stashed
	}
	copied := h.logits.Slice(0, stashed.Len)
	r.do(kernel.Copy{Src: stashed, Dst: copied})
	return copied
}

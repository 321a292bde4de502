package tokenizer

// A piece is a part of the input on its way to the model. Steps rewrite and split it, and origin
// keeps for each of its bytes the offset in the input that it came from.
type piece struct {
	text   string
	origin []int32
}

// A span is the bytes [from, to) of a text.
type span struct{ from, to int }

func newPiece(text string) piece {
	origin := make([]int32, len(text))
	for i := range origin {
		origin[i] = int32(i)
	}
	return piece{text, origin}
}

func (p piece) slice(from, to int) piece {
	return piece{p.text[from:to], p.origin[from:to]}
}

// token returns an id as the token for the bytes [from, to).
func (p piece) token(id int32, from, to int) token {
	return token{id, p.origin[from], p.origin[to-1]}
}

// prepend puts a prefix before a piece that is not empty.
func (p piece) prepend(prefix string) piece {
	if p.text == "" {
		return p
	}
	out := newPieceBuilder(len(prefix) + len(p.text))
	out.write(prefix, p.origin[0])
	out.copy(p)
	return out.piece()
}

// replace puts content in the place of each span.
func (p piece) replace(spans []span, content string) piece {
	if len(spans) == 0 {
		return p
	}
	out := newPieceBuilder(len(p.text) + len(spans)*len(content))
	done := 0
	for _, s := range spans {
		out.copy(p.slice(done, s.from))
		out.write(content, p.origin[s.from])
		done = s.to
	}
	out.copy(p.slice(done, len(p.text)))
	return out.piece()
}

type pieceBuilder struct {
	text   []byte
	origin []int32
}

func newPieceBuilder(capacity int) pieceBuilder {
	return pieceBuilder{make([]byte, 0, capacity), make([]int32, 0, capacity)}
}

// write adds a text that came from one place of the input.
func (b *pieceBuilder) write(text string, origin int32) {
	b.text = append(b.text, text...)
	for range len(text) {
		b.origin = append(b.origin, origin)
	}
}

func (b *pieceBuilder) copy(p piece) {
	b.text = append(b.text, p.text...)
	b.origin = append(b.origin, p.origin...)
}

func (b *pieceBuilder) piece() piece { return piece{string(b.text), b.origin} }

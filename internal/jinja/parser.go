package jinja

type parser struct {
	tokens []token // those not read yet; the last is endOfSource
	line   int
	depth  int
	inLoop bool
}

func (p *parser) next() token {
	t := p.tokens[0]
	if t.kind != endOfSource {
		p.tokens = p.tokens[1:]
	}
	p.line = t.line
	return t
}

// sees reports whether the next tokens are these names or signs.
func (p *parser) sees(words ...string) bool {
	for i, word := range words {
		if t := p.tokens[i]; (t.kind != nameToken && t.kind != signToken) || t.text != word {
			return false
		}
	}
	return true
}

// accept reads those names or signs, if they come next.
func (p *parser) accept(words ...string) bool {
	if !p.sees(words...) {
		return false
	}
	for range words {
		p.next()
	}
	return true
}

func (p *parser) expect(word string) {
	if !p.accept(word) {
		fail("expected %s, and found %.40s", word, p.next().text)
	}
}

func (p *parser) name() string {
	t := p.next()
	if t.kind != nameToken {
		fail("expected a name, and found %.40s", t.text)
	}
	return t.text
}

// commaSeparated calls item for each one up to a closing bracket.
func (p *parser) commaSeparated(closing string, item func()) {
	for !p.accept(closing) {
		item()
		if !p.sees(closing) {
			p.expect(",")
		}
	}
}

// descend counts a level of the closures that are being built, which bounds the stack of a run.
func (p *parser) descend() {
	if p.depth++; p.depth > MaxDepth {
		fail("the template nests more than %d deep", MaxDepth)
	}
}

func (p *parser) ascendTo(depth int) { p.depth = depth }

package generate

import (
	"container/list"
	"slices"

	"github.com/fusegrad/fusegrad/ops"
)

// page is one page of the cache, in every layer.
type page struct {
	number int
	users  int
	idle   *list.Element // its place in pool.idle, while it has no users

	// These are set while it is published, for other sequences to find.
	serial uint64
	key    prefix
	tokens []int
}

// prefix says what comes before a published page, and how the page begins. It names the page before by a serial
// number that is never given again, so nothing is found behind a page that has since been overwritten.
type prefix struct {
	adapter uint64 // the fingerprint of its weights
	after   uint64
	first   int
}

// pool lends out the pages. One that is given back keeps its contents until it is needed for others.
// A sequence shares the published pages that are full, and writes only to pages that are not published.
type pool struct {
	idle      list.List // of *page, the next to be overwritten first
	published map[prefix][]*page
	serials   uint64
}

func newPool(pages int) *pool {
	p := &pool{published: map[prefix][]*page{}}
	for number := range pages {
		fresh := &page{number: number}
		fresh.idle = p.idle.PushBack(fresh)
	}
	return p
}

func (p *pool) use(taken *page) {
	if taken.users == 0 {
		p.idle.Remove(taken.idle)
	}
	taken.users++
}

func (p *pool) leave(left *page) {
	left.users--
	switch {
	case left.users > 0:
	case left.serial != 0:
		left.idle = p.idle.PushBack(left)
	default:
		left.idle = p.idle.PushFront(left)
	}
}

func (p *pool) withdraw(old *page) {
	if old.serial == 0 {
		return
	}
	old.serial = 0
	p.published[old.key] = slices.DeleteFunc(p.published[old.key], func(other *page) bool { return other == old })
	if len(p.published[old.key]) == 0 {
		delete(p.published, old.key)
	}
}

// keyAfter is that of the page of s that comes after some.
func keyAfter(s *sequence, before []*page) prefix {
	key := prefix{adapter: s.slot.fingerprint, first: s.tokens[len(before)*ops.PageSize]}
	if len(before) > 0 {
		key.after = before[len(before)-1].serial
	}
	return key
}

// best returns the published page that serves most of some tokens, and how many. A full page must match
// throughout. Any other will be written on, which is worth it only if at least half of it matches.
func (p *pool) best(key prefix, tokens []int) (best *page, most int) {
	for _, candidate := range p.published[key] {
		n, held := 0, len(candidate.tokens)
		for n < min(held, len(tokens)) && candidate.tokens[n] == tokens[n] {
			n++
		}
		if n > most && (n == held || held < ops.PageSize && 2*n >= held) {
			best, most = candidate, n
		}
	}
	return best, most
}

// find returns the published pages with which s begins, and the tokens that they serve.
// The last token is left to be read, for its logits.
func (p *pool) find(s *sequence) (found []*page, tokens int) {
	for tokens == len(found)*ops.PageSize && tokens < len(s.tokens)-1 {
		next, n := p.best(keyAfter(s, found), s.tokens[tokens:len(s.tokens)-1])
		if next == nil {
			break
		}
		found, tokens = append(found, next), tokens+n
	}
	return found, tokens
}

// admit gives s pages for all its tokens, if that leaves some to spare.
func (p *pool) admit(s *sequence, spare int) bool {
	found, tokens := p.find(s)
	needed := pagesFor(len(s.tokens))
	for _, shared := range found {
		if shared.users > 0 {
			needed--
		}
	}
	if needed+spare > p.idle.Len() {
		return false
	}
	for _, shared := range found {
		p.use(shared)
	}
	if tokens%ops.PageSize != 0 {
		p.withdraw(found[len(found)-1])
	}
	s.pages, s.cached = found, tokens
	return p.grow(s)
}

// grow adds what pages s lacks for its tokens, as far as there are any.
func (p *pool) grow(s *sequence) bool {
	for len(s.pages) < pagesFor(len(s.tokens)) {
		if p.idle.Len() == 0 {
			return false
		}
		next := p.idle.Front().Value.(*page)
		p.withdraw(next)
		p.use(next)
		s.pages = append(s.pages, next)
	}
	return true
}

// publish offers page i of s to others. If they have the same already, s takes theirs, which has the same bits.
func (p *pool) publish(s *sequence, i int) {
	key, own := keyAfter(s, s.pages[:i]), s.pages[i]
	tokens := s.tokens[i*ops.PageSize : min((i+1)*ops.PageSize, s.cached)]
	for _, twin := range p.published[key] {
		if slices.Equal(twin.tokens, tokens) {
			p.use(twin)
			p.leave(own)
			s.pages[i] = twin
			return
		}
	}
	p.serials++
	own.serial, own.key, own.tokens = p.serials, key, append(own.tokens[:0], tokens...)
	p.published[key] = append(p.published[key], own)
}

// advance notes that n more tokens of s are stored.
func (p *pool) advance(s *sequence, n int) {
	full := s.cached / ops.PageSize
	s.cached += n
	for ; full < s.cached/ops.PageSize; full++ {
		p.publish(s, full)
	}
}

// release takes back the pages of s. Its last ones will be overwritten first, being of use to the fewest.
func (p *pool) release(s *sequence) {
	if s.cached%ops.PageSize != 0 {
		p.publish(s, s.cached/ops.PageSize)
	}
	for _, own := range slices.Backward(s.pages) {
		p.leave(own)
	}
	s.pages, s.cached = nil, 0
}

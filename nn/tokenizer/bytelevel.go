package tokenizer

// A byte-level vocabulary spells the printable bytes of Latin-1 as themselves, and the others as U+0100 onwards.
var spellingOfByte, byteOfSpelling = func() (spelling [256]string, bytes map[rune]byte) {
	bytes = make(map[rune]byte, len(spelling))
	next := rune(0x100)
	for b := range spelling {
		r := rune(b)
		if b <= ' ' || (0x7f <= b && b <= 0xa0) || b == 0xad {
			r = next
			next++
		}
		spelling[b], bytes[r] = string(r), byte(b)
	}
	return spelling, bytes
}()

func spellBytes(p piece) piece {
	size := 0
	for i := range len(p.text) {
		size += len(spellingOfByte[p.text[i]])
	}
	if size == len(p.text) {
		return p
	}
	out := newPieceBuilder(size)
	for i := range len(p.text) {
		out.write(spellingOfByte[p.text[i]], p.origin[i])
	}
	return out.piece()
}

// unspellBytes returns the bytes that a token spells. An added token may be plain text, and is returned as it is.
func unspellBytes(token string) string {
	bytes := make([]byte, 0, len(token))
	for _, r := range token {
		b, ok := byteOfSpelling[r]
		if !ok {
			return token
		}
		bytes = append(bytes, b)
	}
	return string(bytes)
}

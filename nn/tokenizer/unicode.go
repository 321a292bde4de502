package tokenizer

import (
	"sort"
	"unicode"
)

// One old character of each category.
const (
	upper    = 'Ա'
	lower    = 'ա'
	modifier = 'ՙ'
	letter   = 'א'
	mark     = '\u0591'
	spacing  = '\u0903'
	digit    = '٠'
	punct    = '։'
	symbol   = '҂'
)

// unicode16 holds the characters whose category Python's library knows, from Unicode 16, and Go's tables do not.
var unicode16 = []struct{ first, last, like rune }{
	{0x897, 0x897, mark}, {0x1B4E, 0x1B4F, punct}, {0x1B7F, 0x1B7F, punct}, {0x1C89, 0x1C89, upper},
	{0x1C8A, 0x1C8A, lower}, {0x2427, 0x2429, symbol}, {0x2FFC, 0x2FFF, symbol}, {0x31E4, 0x31E5, symbol},
	{0x31EF, 0x31EF, symbol}, {0xA7CB, 0xA7CC, upper}, {0xA7CD, 0xA7CD, lower}, {0xA7DA, 0xA7DA, upper},
	{0xA7DB, 0xA7DB, lower}, {0xA7DC, 0xA7DC, upper}, {0x105C0, 0x105F3, letter}, {0x10D40, 0x10D49, digit},
	{0x10D4A, 0x10D4D, letter}, {0x10D4E, 0x10D4E, modifier}, {0x10D4F, 0x10D4F, letter}, {0x10D50, 0x10D65, upper},
	{0x10D69, 0x10D6D, mark}, {0x10D6E, 0x10D6E, punct}, {0x10D6F, 0x10D6F, modifier}, {0x10D70, 0x10D85, lower},
	{0x10D8E, 0x10D8F, symbol}, {0x10EC2, 0x10EC4, letter}, {0x10EFC, 0x10EFC, mark}, {0x11380, 0x11389, letter},
	{0x1138B, 0x1138B, letter}, {0x1138E, 0x1138E, letter}, {0x11390, 0x113B5, letter}, {0x113B7, 0x113B7, letter},
	{0x113B8, 0x113BA, spacing}, {0x113BB, 0x113C0, mark}, {0x113C2, 0x113C2, spacing}, {0x113C5, 0x113C5, spacing},
	{0x113C7, 0x113CA, spacing}, {0x113CC, 0x113CD, spacing}, {0x113CE, 0x113CE, mark}, {0x113CF, 0x113CF, spacing},
	{0x113D0, 0x113D0, mark}, {0x113D1, 0x113D1, letter}, {0x113D2, 0x113D2, mark}, {0x113D3, 0x113D3, letter},
	{0x113D4, 0x113D5, punct}, {0x113D7, 0x113D8, punct}, {0x113E1, 0x113E2, mark}, {0x116D0, 0x116E3, digit},
	{0x1171E, 0x1171E, spacing}, {0x11BC0, 0x11BE0, letter}, {0x11BE1, 0x11BE1, punct}, {0x11BF0, 0x11BF9, digit},
	{0x11F5A, 0x11F5A, mark}, {0x13460, 0x143FA, letter}, {0x16100, 0x1611D, letter}, {0x1611E, 0x16129, mark},
	{0x1612A, 0x1612C, spacing}, {0x1612D, 0x1612F, mark}, {0x16130, 0x16139, digit}, {0x16D40, 0x16D42, modifier},
	{0x16D43, 0x16D6A, letter}, {0x16D6B, 0x16D6C, modifier}, {0x16D6D, 0x16D6F, punct}, {0x16D70, 0x16D79, digit},
	{0x18CFF, 0x18CFF, letter}, {0x1CC00, 0x1CCEF, symbol}, {0x1CCF0, 0x1CCF9, digit}, {0x1CD00, 0x1CEB3, symbol},
	{0x1E5D0, 0x1E5ED, letter}, {0x1E5EE, 0x1E5EF, mark}, {0x1E5F0, 0x1E5F0, letter}, {0x1E5F1, 0x1E5FA, digit},
	{0x1E5FF, 0x1E5FF, punct}, {0x1F8B2, 0x1F8BB, symbol}, {0x1F8C0, 0x1F8C1, symbol}, {0x1FA89, 0x1FA89, symbol},
	{0x1FA8F, 0x1FA8F, symbol}, {0x1FABE, 0x1FABE, symbol}, {0x1FAC6, 0x1FAC6, symbol}, {0x1FADC, 0x1FADC, symbol},
	{0x1FADF, 0x1FADF, symbol}, {0x1FAE9, 0x1FAE9, symbol}, {0x1FBCB, 0x1FBEF, symbol}, {0x2EBF0, 0x2EE5D, letter},
}

// standIn returns a character that a regular expression classes as Python's library classes r.
func standIn(r rune) rune {
	if r < unicode16[0].first {
		return r
	}
	i := sort.Search(len(unicode16), func(i int) bool { return unicode16[i].last >= r })
	if i < len(unicode16) && unicode16[i].first <= r {
		return unicode16[i].like
	}
	return r
}

// isNumeral is the test of the Digits pre-tokenizer, which also knows the numerals of Unicode 17.
func isNumeral(r rune) bool {
	return unicode.IsNumber(standIn(r)) || (0x11DE0 <= r && r <= 0x11DE9) || (0x16FF4 <= r && r <= 0x16FF6)
}

// isWordCharacter is \w, as an added token that must be a whole word sees its neighbours.
func isWordCharacter(r rune) bool {
	return unicode.In(standIn(r), unicode.L, unicode.Nl, unicode.Other_Alphabetic, unicode.M, unicode.Nd, unicode.Pc, unicode.Join_Control)
}

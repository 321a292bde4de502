package jinja

import (
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

type tokenKind int

const (
	endOfSource tokenKind = iota
	textToken             // outside the tags
	nameToken
	literalToken
	signToken // an operator, a bracket or the edge of a tag
)

type token struct {
	kind  tokenKind
	text  string
	value Value // of a literal
	line  int
}

var (
	tagStart    = regexp.MustCompile(`\{[{%#][-+]?`)
	tagEnd      = regexp.MustCompile(`^(-?\}\}|[-+]?%\})`)
	rawStart    = regexp.MustCompile(`^\s*raw\s*(-?%\})`)
	rawEnd      = regexp.MustCompile(`(\{%[-+]?)\s*endraw\s*([-+]?%\})`)
	namePattern = regexp.MustCompile(`^[\pL_][\pL\pN_]*`)
	numeral     = regexp.MustCompile(`^\d[\d_]*(\.\d[\d_]*)?([eE][-+]?\d+)?`)
	signPattern = regexp.MustCompile(`^(//|\*\*|[=!<>]=|[-+*/%~\[\](){}<>=.:|,])`)
)

// isSpace is Python's str.isspace.
func isSpace(r rune) bool { return unicode.IsSpace(r) || (0x1c <= r && r <= 0x1f) }

// lexer has Jinja's trim_blocks and lstrip_blocks on: a statement alone on its line leaves nothing.
type lexer struct {
	rest      string
	line      *int
	lineStart bool // whether rest starts a line
	tokens    []token
}

func lex(source string, line *int) []token {
	source = strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(source)
	*line = 1
	l := &lexer{rest: strings.TrimSuffix(source, "\n"), line: line, lineStart: true}
	for {
		at := tagStart.FindStringIndex(l.rest)
		if at == nil {
			l.text(len(l.rest), "{{")
			l.emit(endOfSource, "the end of the template", nil)
			return l.tokens
		}
		opening := l.rest[at[0]:at[1]]
		l.text(at[0], opening)
		l.take(len(opening))
		switch {
		case opening[1] == '#':
			l.comment()
		case opening[1] == '%' && rawStart.MatchString(l.rest):
			l.raw()
		default:
			l.tag(opening[:2])
		}
	}
}

func (l *lexer) take(n int) string {
	taken := l.rest[:n]
	l.rest = l.rest[n:]
	*l.line += strings.Count(taken, "\n")
	if n > 0 {
		l.lineStart = taken[n-1] == '\n'
	}
	return taken
}

func (l *lexer) skipSpace() { l.take(len(l.rest) - len(strings.TrimLeftFunc(l.rest, isSpace))) }

func (l *lexer) emit(kind tokenKind, text string, value Value) {
	l.tokens = append(l.tokens, token{kind, text, value, *l.line})
}

// text emits the n bytes before a tag's opening, without the space that the opening takes.
func (l *lexer) text(n int, opening string) {
	lineStart := l.lineStart
	text := l.take(n)
	lastLine := strings.LastIndexByte(text, '\n') + 1
	switch {
	case strings.HasSuffix(opening, "-"):
		text = strings.TrimRightFunc(text, isSpace)
	case (opening == "{%" || opening == "{#") && (lastLine > 0 || lineStart) && strings.TrimFunc(text[lastLine:], isSpace) == "":
		text = text[:lastLine]
	}
	if text != "" {
		l.emit(textToken, text, nil)
	}
}

// after skips the space that a tag's closing takes.
func (l *lexer) after(closing string) {
	switch {
	case closing[0] == '-':
		l.skipSpace()
	case closing[0] != '+' && closing != "}}" && strings.HasPrefix(l.rest, "\n"):
		l.take(1)
	}
}

func (l *lexer) comment() {
	end := strings.Index(l.rest, "#}")
	if end < 0 {
		fail("a comment is not closed")
	}
	comment := l.take(end + 2)
	l.after(comment[max(0, end-1):])
}

func (l *lexer) raw() {
	start := rawStart.FindStringSubmatch(l.rest)
	l.take(len(start[0]))
	if start[1][0] == '-' {
		l.skipSpace()
	}
	end := rawEnd.FindStringSubmatchIndex(l.rest)
	if end == nil {
		fail("raw is not closed")
	}
	opening, closing := l.rest[end[2]:end[3]], l.rest[end[4]:end[5]]
	l.text(end[0], opening)
	l.take(end[1] - end[0])
	l.after(closing)
}

func (l *lexer) tag(opening string) {
	l.emit(signToken, opening, nil)
	for braces := 0; ; {
		l.skipSpace()
		if closing := tagEnd.FindString(l.rest); closing != "" && braces == 0 {
			l.emit(signToken, closing[len(closing)-2:], nil)
			l.after(l.take(len(closing)))
			return
		}
		l.word()
		switch last := l.tokens[len(l.tokens)-1]; {
		case last.kind == signToken && last.text == "{":
			braces++
		case last.kind == signToken && last.text == "}":
			braces--
		}
	}
}

// word emits one token of a tag.
func (l *lexer) word() {
	if l.rest == "" {
		fail("a tag is not closed")
	}
	if l.rest[0] == '"' || l.rest[0] == '\'' {
		l.emit(literalToken, "a string", l.quoted())
	} else if name := namePattern.FindString(l.rest); name != "" {
		l.emit(nameToken, l.take(len(name)), nil)
	} else if digits := numeral.FindString(l.rest); digits != "" {
		l.emit(literalToken, l.take(len(digits)), parseNumber(digits))
	} else if sign := signPattern.FindString(l.rest); sign != "" {
		l.emit(signToken, l.take(len(sign)), nil)
	} else {
		fail("unexpected character %.1q", l.rest)
	}
}

func parseNumber(digits string) Value {
	digits = strings.ReplaceAll(digits, "_", "")
	if n, err := strconv.Atoi(digits); err == nil {
		return n
	}
	x, err := strconv.ParseFloat(digits, 64)
	if err != nil || !strings.ContainsAny(digits, ".eE") {
		fail("the number %.40s is out of range", digits)
	}
	return x
}

// quoted reads a string with Python's escapes. An unknown escape keeps its backslash.
func (l *lexer) quoted() string {
	quote := l.take(1)
	var text strings.Builder
	for !strings.HasPrefix(l.rest, quote) {
		switch {
		case len(l.rest) < 2:
			fail("a string is not closed")
		case l.rest[0] != '\\':
			_, size := utf8.DecodeRuneInString(l.rest)
			text.WriteString(l.take(size))
		case l.rest[1] == '\n':
			l.take(2)
		case l.rest[1] == '"' || l.rest[1] == '\'':
			text.WriteString(l.take(2)[1:])
		default:
			r, _, tail, err := strconv.UnquoteChar(l.rest, 0)
			if err != nil && strings.ContainsAny(l.rest[1:2], "xuUN01234567") {
				fail("the escape at %.10q is not supported", l.rest)
			} else if err != nil {
				r, tail = '\\', l.rest[1:]
			}
			text.WriteRune(r)
			l.take(len(l.rest) - len(tail))
		}
	}
	l.take(1)
	return text.String()
}

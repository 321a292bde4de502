// Package corpus reads the text that the examples learn from.
package corpus

import (
	"bytes"
	"errors"
	"fmt"
	"go/build"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/charmap"
	utf16 "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"
	"golang.org/x/text/unicode/norm"
)

// Opticks returns the path of Newton's Opticks, which ships with Go.
func Opticks() (string, error) {
	root := build.Default.GOROOT
	if out, err := exec.Command("go", "env", "GOROOT").Output(); err == nil {
		root = strings.TrimSpace(string(out))
	}
	path := filepath.Join(root, "src", "testdata", "Isaac.Newton-Opticks.txt")
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("the default text, %s, is missing, as some packages of Go leave it out; "+
			"pass any plain text of a few hundred kilobytes with -text FILE", path)
	}
	return path, nil
}

// Read returns the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252.
func Read(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	text, err := decode(data)
	if err != nil {
		return "", fmt.Errorf("%s %w", path, err)
	}
	return text, nil
}

var errNotText = errors.New("is not plain text in a known encoding; save it as UTF-8 text")

func decode(data []byte) (string, error) {
	enc := detect(data)
	if enc == nil {
		return "", errNotText
	}
	decoded, err := enc.NewDecoder().Bytes(data)
	if err != nil {
		return "", errNotText
	}
	text := strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(norm.NFC.String(string(decoded)))
	if strings.TrimSpace(text) == "" {
		return "", errors.New("is empty")
	}
	if garbled(text) {
		return "", errNotText
	}
	return text, nil
}

// garbled allows for a stray byte, or a last character that was cut short.
func garbled(text string) bool {
	odd := 0
	for _, r := range text {
		if r == utf8.RuneError || !unicode.IsGraphic(r) && !unicode.IsSpace(r) && !unicode.Is(unicode.Cf, r) {
			odd++
		}
	}
	return odd > 1+utf8.RuneCountInString(text)/100
}

var (
	littleEndian16 = utf16.UTF16(utf16.LittleEndian, utf16.IgnoreBOM)
	bigEndian16    = utf16.UTF16(utf16.BigEndian, utf16.IgnoreBOM)
)

func detect(data []byte) encoding.Encoding {
	for _, mark := range []struct {
		bytes string
		encoding.Encoding
	}{
		{"\xff\xfe\x00\x00", utf32.UTF32(utf32.LittleEndian, utf32.IgnoreBOM)},
		{"\x00\x00\xfe\xff", utf32.UTF32(utf32.BigEndian, utf32.IgnoreBOM)},
		{"\xff\xfe", littleEndian16}, {"\xfe\xff", bigEndian16},
	} {
		if bytes.HasPrefix(data, []byte(mark.bytes)) {
			return mark.Encoding
		}
	}
	// Without a mark, UTF-16 shows in the zero halves of its spaces and line ends.
	var zeros [2]int
	for i := 0; i+1 < len(data); i += 2 {
		if blank := data[i] | data[i+1]; (blank == ' ' || blank == '\n' || blank == '\r') && (data[i] == 0) != (data[i+1] == 0) {
			zeros[min(data[i], 1)]++
		}
	}
	switch {
	case zeros[1] > zeros[0] && zeros[1] > len(data)/2000:
		return littleEndian16
	case zeros[0] > zeros[1] && zeros[0] > len(data)/2000:
		return bigEndian16
	}
	return detectByBytes(data)
}

func detectByBytes(data []byte) encoding.Encoding {
	var invalid, multibyte int
	for rest := data; len(rest) > 0; {
		r, n := utf8.DecodeRune(rest)
		if rest = rest[n:]; n > 1 {
			multibyte++
		} else if r == utf8.RuneError {
			invalid++
		}
	}
	switch {
	case invalid*10 <= multibyte:
		return utf16.UTF8
	case invalid+multibyte < len(data)/5: // accents are few; another script's code page has many such bytes
		return charmap.Windows1252
	default:
		return nil
	}
}

// Package corpus reads the text that the examples learn from.
package corpus

import (
	"errors"
	"fmt"
	"go/build"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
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

// Read returns the text of a file in UTF-8 or UTF-16.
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

var errNotText = errors.New("is not text in UTF-8, or in UTF-16 with a byte order mark; save it as UTF-8")

func decode(data []byte) (string, error) {
	decoded, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), data)
	// A download or an excerpt may end within a character.
	text := strings.TrimRight(norm.NFC.String(string(decoded)), "\ufffd")
	switch {
	case err != nil || strings.ContainsRune(text, 0) || strings.ContainsRune(text, utf8.RuneError) && !utf8.Valid(data):
		return "", errNotText
	case strings.TrimSpace(text) == "":
		return "", errors.New("is empty")
	default:
		return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), nil
	}
}

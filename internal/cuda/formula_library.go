package cuda

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/fusegrad/fusegrad/internal/kernel"
)

// termLibrary is the PTX of kernels/formula.cu for one type, cut into pieces to paste.
type termLibrary struct {
	bodies  map[string]string // by the name of the template and its argument, as in "unaryTerm 6"
	support []definition      // the tables and functions that bodies may use, each after those that it uses
}

type definition struct{ name, text string }

var termLibraries = map[kernel.Type]func() (termLibrary, error){
	kernel.Float32: sync.OnceValues(func() (termLibrary, error) { return readTermLibrary(kernel.Float32) }),
	kernel.Float64: sync.OnceValues(func() (termLibrary, error) { return readTermLibrary(kernel.Float64) }),
}

// readTermLibrary turns each function into a block that reads ARG0 to ARG2 and writes RESULT. As a
// function, it would be for the driver to decide whether to inline it.
func readTermLibrary(computed kernel.Type) (termLibrary, error) {
	text, err := readPTX(fmt.Sprintf("formula_%v.ptx.gz", computed))
	if err != nil {
		return termLibrary{}, err
	}
	var (
		table    = regexp.MustCompile(`(?m)^\.(?:global|const) .* (__\w+)\[.*;$`)
		function = regexp.MustCompile(`(?ms)^\.func +(?:\([^)]*\) +)?(\w+)\([^)]*\)\n(\{$.*?^\})$`)
		termName = regexp.MustCompile(`^_Z\d+(\w+Term)ILi(\d+)E`)
		argument = regexp.MustCompile(`ld\.param\.\w(\d+)\s+(%\w+), \[_Z\w+_param_(\d)\]`)
		result   = regexp.MustCompile(`st\.param\.\w(\d+)\s+\[func_retval0\+0\]`)
		// The driver may fuse a product into a sum, even of another term, unless they say how they round.
		fusable = regexp.MustCompile(`\b(add|sub|mul)\.(f32|f64)\b`)
	)
	library := termLibrary{bodies: map[string]string{}}
	for _, match := range table.FindAllStringSubmatch(string(text), -1) {
		library.support = append(library.support, definition{match[1], match[0]})
	}
	for _, match := range function.FindAllStringSubmatch(string(text), -1) {
		term := termName.FindStringSubmatch(match[1])
		if term == nil {
			library.support = append(library.support, definition{match[1], match[0]})
			continue
		}
		body := argument.ReplaceAllString(match[2], "mov.b$1 $2, ARG$3")
		body = result.ReplaceAllString(body, "mov.b$1 RESULT")
		body = fusable.ReplaceAllString(body, "$1.rn.$2")
		body = strings.ReplaceAll(strings.TrimSuffix(body, "}"), "\tret;", "\tbra.uni $L__return;")
		library.bodies[term[1]+" "+term[2]] = body + "$L__return:\n}"
	}
	return library, nil
}

// paste gives a block that sets result to a function of args.
func (l termLibrary) paste(template string, function int, result string, args [3]string) (string, error) {
	body, ok := l.bodies[fmt.Sprint(template, " ", function)]
	if !ok {
		return "", fmt.Errorf("formula.cu has no %s<%d>", template, function)
	}
	for i, arg := range args {
		body = strings.ReplaceAll(body, fmt.Sprint("ARG", i), arg)
	}
	return strings.ReplaceAll(body, "RESULT", result), nil
}

// withSupport puts before code the definitions that it needs.
func (l termLibrary) withSupport(code string) string {
	for _, d := range slices.Backward(l.support) {
		if strings.Contains(code, d.name) {
			code = d.text + "\n" + code
		}
	}
	return code
}

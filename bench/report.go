package main

import (
	"fmt"
	"io"
	"strings"
)

func printCells(out io.Writer, cells ...string) {
	_, _ = fmt.Fprintf(out, "| %s |\n", strings.Join(cells, " | "))
}

func printColumns(out io.Writer, columns ...string) {
	printCells(out, columns...)
	_, _ = fmt.Fprintf(out, "|%s\n", strings.Repeat("---|", len(columns)))
}

func (s *suite) timesNative() bool { return s.native && s.dev.gpu == nil }

func (s *suite) printHeader(out io.Writer) {
	about, columns := []string{s.dev.name, s.limits.String()}, []string{"case", "ms", "of the limit", "extra MiB"}
	if s.timesNative() {
		columns = append(columns, "Gorgonia's extra MiB", "Gorgonia")
	}
	for _, p := range s.peers {
		about, columns = append(about, p.Version), append(columns, p.Ways...)
	}
	_, _ = fmt.Fprintf(out, "%s.\n\n", strings.Join(about, "; "))
	printColumns(out, columns...)
}

func (s *suite) printRow(out io.Writer, w workload, r comparison) {
	cells := []string{w.String(), milliseconds(r.fused), cell("%.0f%%", 100*s.limits.share(w, r.fused)), mebibytes(r.fused)}
	if s.timesNative() {
		cells = append(cells, mebibytes(r.native), speedUp(r.native.seconds/r.fused.seconds))
	}
	for _, p := range s.peers {
		for _, way := range p.Ways {
			cells = append(cells, speedUp(median(r.peers[way])/r.fused.seconds))
		}
	}
	printCells(out, cells...)
}

// speedUp makes a loss stand out.
func speedUp(ratio float64) string {
	switch {
	case ratio >= 10:
		return cell("%.0f×", ratio)
	case ratio > 0 && ratio < 0.995:
		return cell("**%.2f×**", ratio)
	default:
		return cell("%.2f×", ratio)
	}
}

// cell shows a dash for what was not measured.
func cell(format string, v float64) string {
	if v == 0 {
		return "–"
	}
	return fmt.Sprintf(format, v)
}

func threeDigits(v float64) string {
	if v >= 100 {
		return cell("%.0f", v)
	}
	return cell("%#.3g", v)
}

func milliseconds(r result) string { return threeDigits(r.seconds * 1e3) }

func mebibytes(r result) string { return threeDigits(float64(r.bytes) / (1 << 20)) }

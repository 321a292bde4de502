package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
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
	about := []string{s.dev.name, s.limits.String()}
	var libraries []string
	for _, p := range s.peers {
		about = append(about, p.Version)
		libraries = append(libraries, p.BLAS)
	}
	_, _ = fmt.Fprintf(out, "%s.%s\n\n", strings.Join(about, "; "), missingBLAS(libraries))
	printColumns(out, "case", "ms", "of the limit", "extra MiB", "best peer, ms", "speed-up", "other peers, ms")
}

// missingBLAS warns if PyTorch ran on only one of the libraries, since each is far the faster on some CPUs.
func missingBLAS(libraries []string) string {
	if slices.Contains(libraries, "MKL") == slices.Contains(libraries, "OpenBLAS") {
		return ""
	}
	return " **Products may lack their best peer:** give -python twice, for a PyTorch on MKL and one on OpenBLAS."
}

// summary gives one ratio, against the fastest peer.
func (r comparison) summary() (best string, ratio float64, rest string) {
	best = "–"
	var others []string
	for i, p := range r.ranking() {
		text := p.way + " " + threeDigits(p.seconds*1e3)
		if i == 0 {
			best, ratio = text, p.seconds/r.fused.seconds
		} else {
			others = append(others, text)
		}
	}
	return best, ratio, cmp.Or(strings.Join(others, "; "), "–")
}

func (s *suite) printRow(out io.Writer, w workload, r comparison) {
	best, ratio, others := r.summary()
	share := cell("%.0f%%", 100*s.limits.share(w, r.fused))
	printCells(out, w.String(), milliseconds(r.fused), share, mebibytes(r.fused), best, speedUp(ratio), others)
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

package main

import (
	"fmt"
	"io"
	"strings"
)

var columns = []string{
	"case", "fusegrad ms", "of copy speed", "extra MiB", "Gorgonia ms", "its extra MiB",
	"PyTorch eager ms", "compiled ms", "speed-up over the better",
}

func (s *suite) printHeader(out io.Writer) {
	_, _ = fmt.Fprintf(out, "%s; a copy moves %.1f GB/s", s.dev.name, s.bandwidth/1e9)
	if s.torch != nil {
		_, _ = fmt.Fprint(out, "; PyTorch ", s.torch.version)
	}
	_, _ = fmt.Fprintf(out, "\n\n| %s |\n|%s\n", strings.Join(columns, " | "), strings.Repeat("---|", len(columns)))
}

func (s *suite) printRow(out io.Writer, w workload, r comparison) {
	best := r.eager.seconds
	if r.compiled.seconds > 0 {
		best = min(best, r.compiled.seconds)
	}
	cells := []string{
		w.String(), milliseconds(r.fused), cell("%.0f%%", 100*w.traffic()/r.fused.seconds/s.bandwidth), mebibytes(r.fused),
		milliseconds(r.native), mebibytes(r.native),
		milliseconds(r.eager), milliseconds(r.compiled), cell("%.2f×", best/r.fused.seconds),
	}
	_, _ = fmt.Fprintf(out, "| %s |\n", strings.Join(cells, " | "))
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

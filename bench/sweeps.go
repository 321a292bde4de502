package main

import (
	"fmt"
	"io"
	"regexp"
	"runtime/debug"
	"slices"
)

// sweepTable has a row for each size, and a column for each way to make a workload of it.
type sweepTable struct {
	name    string
	sizes   []int
	columns []string
	make    func(column, size int) workload
}

// powersAndOdd lists the powers of two up to most, with an odd number between each pair.
func powersAndOdd(most int) (sizes []int) {
	for n := 1; n <= most; n *= 2 {
		sizes = append(sizes, n)
		if n > 1 && n < most {
			sizes = append(sizes, n*3/2|1)
		}
	}
	return sizes
}

func (s *suite) sweepTables() []sweepTable {
	elements, side, types := 1<<24, 512, []string{"float32", "bfloat16"}
	if s.dev.gpu != nil {
		elements, side = 1<<26, 2048
	}
	return []sweepTable{
		{"row length", powersAndOdd(1 << 22), []string{"softmax float32", "softmax bfloat16", "cross-entropy float32"}, func(column, n int) workload {
			return training([]string{"softmax", "cross-entropy"}[column/2], types[column%2], elements/n, n)
		}},
		{"segment size", powersAndOdd(1 << 12), types, func(column, n int) workload {
			return training("segments", types[column], min(8192/n, 64), n, side, side)
		}},
	}
}

// sweep shows cliffs: it gives each size's share of the hardware's limit.
func (s *suite) sweep(out io.Writer, filter *regexp.Regexp) error {
	_, _ = fmt.Fprintf(out, "%s; %v.\n", s.dev.name, s.limits)
	for _, table := range s.sweepTables() {
		if !filter.MatchString(table.name) {
			continue
		}
		_, _ = fmt.Fprintln(out)
		printColumns(out, append([]string{table.name}, table.columns...)...)
		for _, size := range table.sizes {
			cells := []string{fmt.Sprint(size)}
			for column := range table.columns {
				w := table.make(column, size)
				r, err := s.alone(w, recipes[w.Op].fused)
				if err != nil {
					return fmt.Errorf("%v: %w", w, err)
				}
				cells = append(cells, cell("%.0f%%", 100*s.limits.share(w, r)))
			}
			printCells(out, cells...)
		}
	}
	if !filter.MatchString("ten times") {
		return nil
	}
	return s.tenTimes(out)
}

// tenTimes grows a workload along the axis in which its time and memory should be linear.
func (s *suite) tenTimes(out io.Writer) error {
	dtype, n := "float32", 1
	if s.dev.gpu != nil {
		dtype, n = "bfloat16", 8
	}
	_, _ = fmt.Fprintln(out)
	printColumns(out, "case", "at ten times the first size, time", "extra memory")
	for _, w := range []workload{
		training("softmax", dtype, 512*n, 50304), training("causal", dtype, 32*n, 12, 128, 128), training("cross-entropy", dtype, 512*n, 50257),
		training("divergence", dtype, 256*n, 50257), training("segments", dtype, 16*n, 99, 1024, 1024), training("linear-loss", dtype, 512*n, 256, 50257),
		training("attention", dtype, 2*n, 8, 1024, 64), training("layer-norm", dtype, 8192*n, 1024),
	} {
		var results [2]result
		for i, factor := range []int{1, 10} {
			grown := w
			grown.Shape = slices.Concat([]int{w.Shape[0] * factor}, w.Shape[1:])
			var err error
			if results[i], err = s.alone(grown, recipes[w.Op].fused); err != nil {
				return fmt.Errorf("%v: %w", grown, err)
			}
			debug.FreeOSMemory()
		}
		printCells(out, append([]string{w.String()}, growthOf(results)...)...)
	}
	return nil
}

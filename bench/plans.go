package main

import (
	"errors"
	"fmt"
	"io"
	"regexp"

	"github.com/fusegrad/fusegrad/ops"
)

var plans = []ops.Plan{ops.PlanAuto, ops.PlanOnePass, ops.PlanOnline, ops.PlanThreePass, ops.PlanSplit, ops.PlanAcross}

// comparePlans times a forward softmax of one size, cut into rows of many lengths.
func (s *suite) comparePlans(out io.Writer, filter *regexp.Regexp) error {
	elements := 1 << 24
	if s.dev.gpu != nil {
		elements <<= 3
	}
	columns := []string{"case", "chosen"}
	for _, p := range plans {
		columns = append(columns, p.String())
	}
	_, _ = fmt.Fprintf(out, "%s; ms\n\n", s.dev.name)
	printColumns(out, columns...)
	for _, dtype := range []string{"float32", "bfloat16"} {
		for _, length := range []int{2, 8, 16, 128, 2048, 1 << 15, 1 << 17, 1 << 19, 1 << 22, elements} {
			w := forward("softmax", dtype, elements/length, length)
			if !filter.MatchString(w.String()) {
				continue
			}
			cells, err := s.timePlans(w)
			if err != nil {
				return fmt.Errorf("%v: %w", w, err)
			}
			printCells(out, append([]string{w.String()}, cells...)...)
		}
	}
	return nil
}

func (s *suite) timePlans(w workload) (cells []string, err error) {
	c, err := s.prepare(w, recipes[w.Op].fused)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, c.vm.Close()) }()
	chosen, err := s.dev.planOf(c.output)
	if err != nil {
		return nil, err
	}
	samples := make([][]float64, len(plans))
	for range rounds {
		for i, p := range plans {
			if err := ops.ForcePlan(c.output, p); err != nil {
				return nil, err
			}
			_, unfit := s.dev.planOf(c.output)
			if length := w.Shape[1]; unfit != nil || p == ops.PlanSplit && length < 1<<15 || p == ops.PlanAcross && length > 128 {
				continue
			}
			c.samples = samples[i]
			if err := c.sample(s.budget / rounds); err != nil {
				return nil, err
			}
			samples[i] = c.samples
		}
	}
	cells = append(cells, chosen.String())
	for _, seconds := range samples {
		cells = append(cells, milliseconds(result{seconds: median(seconds)}))
	}
	return cells, nil
}

package main

import (
	"cmp"
	"fmt"
	"io"
	"maps"
	"slices"
	"time"
)

// opTotal adds up the instructions of one op on operands of one size.
type opTotal struct {
	op           string
	bytes, count int
	time         time.Duration
	least        float64 // in seconds, at the hardware's limit
}

// printProfile lists the ops of a run, the slowest first.
func printProfile(out io.Writer, run trainingRun) {
	const longestName = 110
	totals := map[string]opTotal{}
	var all time.Duration
	for _, t := range run.profile {
		key := fmt.Sprint(t.Op, t.Bytes)
		total := totals[key]
		totals[key] = opTotal{t.Op, t.Bytes, total.count + 1, total.time + t.Time, total.least + t.Share*t.Time.Seconds()}
		all += t.Time
	}
	_, _ = fmt.Fprintf(out, "\nA run's %d instructions take %.2f ms, launched one by one. The solver's Step after it takes %.2f ms.\n\n",
		len(run.profile), all.Seconds()*1e3, run.solverTime.Seconds()*1e3)
	printColumns(out, "op", "MiB each", "count", "ms in all", "of the limit")
	for _, t := range slices.SortedFunc(maps.Values(totals), func(a, b opTotal) int { return cmp.Compare(b.time, a.time) }) {
		printCells(out, fmt.Sprintf("%.*s", longestName, t.op), cell("%.1f", float64(t.bytes)/(1<<20)), fmt.Sprint(t.count),
			cell("%.3f", t.time.Seconds()*1e3), cell("%.0f%%", 100*t.least/t.time.Seconds()))
	}
}

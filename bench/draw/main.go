// Command draw plots the tables of a Markdown page. An image link, such as
// ![title](name.png), gets a plot of the next table, in a file beside the page.
package main

import (
	"fmt"
	"log"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: draw PAGE.md")
	}
	if err := drawPage(os.Args[1]); err != nil {
		log.Fatal("draw: ", err)
	}
}

var figure = regexp.MustCompile(`(?m)^!\[(.*)\]\(([\w-]+\.(?:png|svg))\)\n\n(?:[^|\n].*\n|\n)*?((?:\|.*\n)+)`)

func drawPage(path string) error {
	page, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	for _, match := range figure.FindAllStringSubmatch(string(page), -1) {
		p, t := plot.New(), parseTable(match[3])
		p.Title.Text = match[1]
		fill, height := t.plotShares, 3.5*vg.Inch
		if t.columns[0] == "case" {
			fill, height = t.plotSpeedUps, vg.Inch+vg.Length(len(t.rows))*vg.Inch/5
		}
		if err = fill(p); err == nil {
			err = p.Save(10*vg.Inch, height, filepath.Join(filepath.Dir(path), match[2]))
		}
		if err != nil {
			return fmt.Errorf("%s: %w", match[2], err)
		}
	}
	return nil
}

type table struct {
	columns []string
	rows    [][]string
}

func parseTable(text string) table {
	var lines [][]string
	for line := range strings.Lines(text) {
		lines = append(lines, strings.Split(strings.Trim(line, "| \n"), " | "))
	}
	return table{lines[0], lines[min(2, len(lines)):]}
}

// number reads a cell that ends in a unit.
func number(cell, unit string) (float64, bool) {
	digits, hasUnit := strings.CutSuffix(strings.Trim(cell, "*"), unit)
	v, err := strconv.ParseFloat(digits, 64)
	return v, hasUnit && err == nil
}

// powers labels an axis at the powers of a base.
func powers(base float64, format string) plot.TickerFunc {
	return func(least, most float64) (ticks []plot.Tick) {
		for v := math.Pow(base, math.Floor(math.Log(least)/math.Log(base))); v <= most; v *= base {
			ticks = append(ticks, plot.Tick{Value: v, Label: fmt.Sprintf(format, v)})
		}
		return ticks
	}
}

// plotSpeedUps gives each case a row, and each peer a mark in it.
func (t table) plotSpeedUps(p *plot.Plot) error {
	rows, series := slices.Clone(t.rows), 0
	slices.Reverse(rows)
	var names []string
	for _, row := range rows {
		names = append(names, row[0])
	}
	even, err := plotter.NewLine(plotter.XYs{{X: 1, Y: -0.5}, {X: 1, Y: float64(len(rows)) - 0.5}})
	if err != nil {
		return err
	}
	p.Add(plotter.NewGrid(), even)
	for column, peer := range t.columns {
		var points plotter.XYs
		for i, row := range rows {
			if ratio, ok := number(row[column], "×"); ok {
				points = append(points, plotter.XY{X: ratio, Y: float64(i)})
			}
		}
		if points == nil {
			continue
		}
		marks, err := plotter.NewScatter(points)
		if err != nil {
			return err
		}
		marks.Color, marks.Radius = plotutil.Color(series), 3
		marks.Shape = []draw.GlyphDrawer{draw.CircleGlyph{}, draw.BoxGlyph{}, draw.PyramidGlyph{}, draw.CrossGlyph{}}[series%4]
		p.Add(marks)
		p.Legend.Add(peer, marks)
		series++
	}
	p.NominalY(names...)
	p.X.Scale, p.X.Tick.Marker, p.X.Label.Text = plot.LogScale{}, powers(2, "%g×"), "the peer's time over ours; left of the line, we lose"
	p.X.Min, p.X.Max = p.X.Min/1.2, p.X.Max*1.2
	return nil
}

// plotShares gives each column a line over the sizes.
func (t table) plotShares(p *plot.Plot) error {
	p.Add(plotter.NewGrid())
	for column := 1; column < len(t.columns); column++ {
		var points plotter.XYs
		for _, row := range t.rows {
			size, isSize := number(row[0], "")
			if share, ok := number(row[column], "%"); ok && isSize {
				points = append(points, plotter.XY{X: size, Y: share})
			}
		}
		line, err := plotter.NewLine(points)
		if err != nil {
			return err
		}
		line.Color, line.Width = plotutil.Color(column-1), 1.5
		p.Add(line)
		p.Legend.Add(t.columns[column], line)
	}
	p.X.Scale, p.X.Tick.Marker, p.X.Label.Text = plot.LogScale{}, powers(4, "%.0f"), t.columns[0]
	p.Y.Min, p.Y.Label.Text = 0, "% of the limit"
	return nil
}

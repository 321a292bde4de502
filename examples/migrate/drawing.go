package main

import (
	"fmt"
	"html"
	"slices"
	"strings"

	"gorgonia.org/gorgonia"
)

const columnWidth, rowHeight, boxWidth, boxHeight = 190, 46, 170, 24

// panel lays out the forward pass of a cost: each node below all that it reads, and the longest chain in the first column.
type panel struct {
	left          int
	places        map[*gorgonia.Node][2]int
	taken         map[int]int // columns, by row
	lines, labels strings.Builder
}

func operands(n *gorgonia.Node) (all gorgonia.Nodes) {
	for it := n.Graph().From(n.ID()); it.Next(); {
		all = append(all, it.Node().(*gorgonia.Node))
	}
	return all
}

func depth(n *gorgonia.Node) (d int) {
	for _, child := range operands(n) {
		d = max(d, depth(child)+1)
	}
	return d
}

// opName leaves out the op's kind and attributes.
func opName(n *gorgonia.Node) string {
	name, _, _ := strings.Cut(strings.TrimSuffix(n.Op().String(), " false"), "{")
	name, _, _ = strings.Cut(name, ":")
	return name
}

// place puts an input right above its reader.
func (p *panel) place(n *gorgonia.Node, readerRow int) [2]int {
	if at, done := p.places[n]; done {
		return at
	}
	row, text, colour := depth(n), n.Name(), "#fff"
	if n.IsVar() {
		row, colour = readerRow-1, "#eee"
	} else {
		text = opName(n)
	}
	if !n.IsVar() && strings.Contains(text, ".") {
		colour = "#cfe8cf"
	}
	if strings.Contains(n.Name(), "{part") {
		text = "its result"
	}
	at := [2]int{p.left + p.taken[row]*columnWidth, (row + 1) * rowHeight}
	p.places[n], p.taken[row] = at, p.taken[row]+1
	children := operands(n)
	slices.SortStableFunc(children, func(a, b *gorgonia.Node) int { return depth(b) - depth(a) })
	for _, child := range children {
		from := p.place(child, row)
		fmt.Fprintf(&p.lines, `<line x1="%d" y1="%d" x2="%d" y2="%d" stroke="#888"/>`+"\n", from[0]+boxWidth/2, from[1]+boxHeight, at[0]+boxWidth/2, at[1])
	}
	fmt.Fprintf(&p.labels, `<rect x="%d" y="%d" width="%d" height="%d" rx="5" fill="%s" stroke="#444"/><text x="%d" y="%d">%s</text>`+"\n",
		at[0], at[1], boxWidth, boxHeight, colour, at[0]+boxWidth/2, at[1]+boxHeight*2/3, html.EscapeString(text))
	return at
}

// drawing is an SVG picture of the two graphs side by side.
func drawing(costs [2]*gorgonia.Node) string {
	var svg strings.Builder
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" font-family="sans-serif" font-size="13" text-anchor="middle">`+
		`<rect width="100%%" height="100%%" fill="#fff"/>`+"\n", 11*columnWidth/2, (depth(costs[0])+2)*rowHeight)
	for i, cost := range costs {
		p := &panel{left: 10 + i*columnWidth*9/4, places: map[*gorgonia.Node][2]int{}, taken: map[int]int{}}
		p.place(cost, 0)
		fmt.Fprintf(&svg, `<text x="%d" y="24" font-weight="bold">%s</text>`+"\n%s%s", p.left+boxWidth/2, titles[i], &p.lines, &p.labels)
	}
	return svg.String() + "</svg>\n"
}

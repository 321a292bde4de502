package main

import (
	"math/rand/v2"
	"slices"

	"gorgonia.org/tensor"
)

const (
	width        = 16
	classes      = 4
	clusterCount = 8
)

// clusters is an endless supply of points, so that every batch is new to the model.
type clusters struct {
	random  *rand.Rand
	centres [clusterCount][width]float32
	// A point's class is the direction along which it lies furthest from its centre.
	directions [clusterCount][classes][width]float32
}

func newClusters() *clusters {
	c := &clusters{random: rand.New(rand.NewPCG(1, 2))}
	for i := range clusterCount {
		c.fill(c.centres[i][:], 1)
		for j := range classes {
			c.fill(c.directions[i][j][:], 1)
		}
	}
	return c
}

func (c *clusters) fill(v []float32, deviation float32) {
	for i := range v {
		v[i] = deviation * float32(c.random.NormFloat64())
	}
}

func (c *clusters) draw(n int) (points, labels *tensor.Dense) {
	x, y := make([]float32, n*width), make([]int, n)
	c.fill(x, 0.5)
	for i := range n {
		point, cluster := x[i*width:][:width], c.random.IntN(clusterCount)
		var scores [classes]float32
		for j, offset := range point {
			for class := range scores {
				scores[class] += offset * c.directions[cluster][class][j]
			}
			point[j] += c.centres[cluster][j]
		}
		y[i] = slices.Index(scores[:], slices.Max(scores[:]))
	}
	return tensor.New(tensor.WithShape(n, width), tensor.WithBacking(x)), tensor.New(tensor.WithShape(n), tensor.WithBacking(y))
}

package main

import (
	"fmt"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
)

func (s *session) drawLoss() error {
	if s.plot == "" || s.world.Rank() > 0 {
		return nil
	}
	var training, heldOut plotter.XYs
	for _, r := range s.history {
		training, heldOut = append(training, plotter.XY{X: float64(r.Step), Y: r.Training}), append(heldOut, plotter.XY{X: float64(r.Step), Y: r.HeldOut})
	}
	p := plot.New()
	p.Title.Text, p.X.Label.Text, p.Y.Label.Text, p.Legend.Top = s.data.name, "step", "loss, nats a word", true
	err := plotutil.AddLinePoints(p, "training", training, "held out", heldOut)
	if err == nil {
		err = p.Save(16*vg.Centimeter, 10*vg.Centimeter, s.plot)
	}
	if err != nil {
		return fmt.Errorf("-plot %s: %w", s.plot, err)
	}
	return nil
}

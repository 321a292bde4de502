package finetune

import (
	"io"

	"gonum.org/v1/gonum/stat"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
)

// mostPoints is about what the picture can show. A longer run is drawn as the means of several steps.
const mostPoints = 400

func (s *session) drawLoss() error {
	if s.ranks.rank > 0 {
		return nil
	}
	var training, heldOut plotter.XYs
	losses := s.report.Losses
	stride := max(1, kernel.CeilDiv(len(losses), mostPoints))
	for from := 0; from < len(losses); from += stride {
		to := min(from+stride, len(losses))
		training = append(training, plotter.XY{X: float64(to), Y: stat.Mean(losses[from:to], nil)})
	}
	for _, point := range (plotter.XYs{{Y: s.report.HeldOutBefore}, {X: float64(len(losses)), Y: s.report.HeldOutAfter}}) {
		if point.Y != 0 {
			heldOut = append(heldOut, point)
		}
	}
	line, err := plotter.NewLine(training)
	if err != nil {
		return err
	}
	dots, err := plotter.NewScatter(heldOut)
	if err != nil {
		return err
	}
	line.Color, dots.Color, dots.Shape, dots.Radius = plotutil.Color(2), plotutil.Color(0), draw.CircleGlyph{}, 3
	p := plot.New()
	p.X.Label.Text, p.Y.Label.Text, p.Legend.Top = "step", "loss, nats a token", true
	p.Add(line, dots)
	p.Legend.Add("training", line)
	p.Legend.Add("held out", dots)
	picture, err := p.WriterTo(16*vg.Centimeter, 10*vg.Centimeter, "png")
	if err != nil {
		return err
	}
	return tensorfile.WriteFolder(s.Out, tensorfile.Contents{"loss.png": func(w io.Writer) error {
		_, err := picture.WriteTo(w)
		return err
	}})
}

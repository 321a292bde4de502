// Command distil trains a next-word model on Newton's Opticks, and then two narrow ones on a tenth of that text:
// one from the words alone, and one from the first model's probabilities. No loss holds any logits.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"

	"gorgonia.org/gorgonia"

	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops"
)

type config struct {
	text  string
	steps int
	beta  float64
}

func main() {
	log.SetFlags(0)
	var c config
	flag.StringVar(&c.text, "text", "", "a plain text `file` to learn (default: Newton's Opticks, which ships with Go)")
	flag.IntVar(&c.steps, "steps", 1500, "training steps of each model")
	flag.Float64Var(&c.beta, "beta", 0, "0 for the KL divergence, 1 for its reverse, and between them for Jensen and Shannon's")
	flag.Parse()
	if _, err := run(c, os.Stdout); err != nil {
		log.Fatal("distil: ", err)
	}
}

// run returns the held-out losses of the teacher, the student that learns alone, and the one that is taught.
func run(c config, out io.Writer) (losses [3]float64, err error) {
	if c.steps < 1 || !(0 <= c.beta && c.beta <= 1) {
		return losses, fmt.Errorf("-steps is %d and -beta is %v; want a positive number, and one in [0, 1]", c.steps, c.beta)
	}
	text, heldOut, err := readText(c.text)
	if err != nil {
		return losses, err
	}
	teacher, teacherErr := newModel(96)
	alone, aloneErr := newModel(24)
	taught, taughtErr := newModel(24)
	if err := errors.Join(teacherErr, aloneErr, taughtErr); err != nil {
		return losses, err
	}
	for i, lesson := range []struct {
		name  string
		model *model
		text  []int
		loss  lossFunc
	}{
		{"the teacher, on all the text", teacher, text, teacher.crossEntropy},
		{"a student, on a tenth", alone, text[:len(text)/10], alone.crossEntropy},
		{"a student, on a tenth, with the teacher", taught, text[:len(text)/10], taught.divergenceFrom(teacher, c.beta)},
	} {
		if err := train(lesson.model, lesson.loss, lesson.text, c.steps); err != nil {
			return losses, err
		}
		if losses[i], err = measure(lesson.model, heldOut); err != nil {
			return losses, err
		}
		log.New(out, "", 0).Printf("held-out loss %.3f: %s", losses[i], lesson.name)
	}
	return losses, nil
}

// train differentiates for the model's own weights, so a teacher in the loss costs no gradient.
func train(m *model, lossOf lossFunc, text []int, steps int) error {
	b := newBatch(256)
	loss, err := lossOf(b)
	if err != nil {
		return err
	}
	weights := m.params.Nodes(loss.Graph())
	if _, err := gorgonia.Grad(loss, weights...); err != nil {
		return err
	}
	vm, err := ops.Compile(loss.Graph())
	if err != nil {
		return err
	}
	solver := nn.NewAdamW(0.01)
	solver.Schedule, solver.WeightDecay = nn.WarmupCosine(steps/20, steps, 0), 0.1
	for range steps {
		if err := b.draw(text); err != nil {
			return err
		}
		if err := vm.Train(solver, gorgonia.NodesToValueGrads(weights)); err != nil {
			return err
		}
	}
	return nil
}

func measure(m *model, text []int) (float64, error) {
	b := newBatch(len(text))
	loss, err := m.crossEntropy(b)
	if err != nil {
		return 0, err
	}
	vm, err := ops.Compile(loss.Graph())
	if err != nil {
		return 0, err
	}
	if err := errors.Join(b.draw(text), vm.RunAll()); err != nil {
		return 0, err
	}
	return float64(loss.Value().Data().(float32)), nil
}

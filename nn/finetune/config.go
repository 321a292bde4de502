package finetune

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"
	"time"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/machine"
	"github.com/fusegrad/fusegrad/ops/dist"
	"github.com/fusegrad/fusegrad/ops/half"
)

// Config describes a run. Model and Out are required. Any other field has a default where it is zero.
type Config struct {
	Model string // a folder, or a name on the hub
	Out   string // the folder for the result

	Data        string         // JSON Lines, a JSON array or plain text; by default a small sample
	HeldOutData string         // a file to measure the loss on; by default a share of Data
	Template    string         // Jinja source to use in place of the model's chat template
	Variables   map[string]any // for the chat template; a record's chat_template_kwargs go over them

	Recipe
	Epochs int // passes over the data; by default 3
	Steps  int // if set, the length of the run in place of Epochs

	Resume    bool          // go on from the checkpoint in Out
	SaveEvery time.Duration // between checkpoints; by default 10 minutes

	Device      Device      // by default the CPU
	World       *dist.World // the ranks that share each step; by default this process alone
	MemoryLimit int         // bytes of intermediate values, as for ops.WithMemoryLimit
	Log         io.Writer   // for progress, which only the first rank writes
}

// Recipe is the settings that a resumed run must keep.
type Recipe struct {
	Full    bool     // train every weight, and no adapter
	Merge   bool     // save the model with the adapter added in
	Targets []string // of the adapter; by default every projection
	Rank    int      // by default 16
	Alpha   float64  // by default twice the rank
	Dropout float64  // of the adapter's input; it also turns on any dropout in the model's configuration

	LearningRate float64 // at its peak; by default 2e-4, or 2e-5 if Full
	WeightDecay  float64
	Dtype        tensor.Dtype `json:"-"` // of the computing; by default float32, or bfloat16 on a Device

	Length     int  // tokens in a row; by default 1,024 (256 for the sample), or the model's context if that is less
	Batch      int  // rows that a rank runs at once; by default 1
	StepTokens int  // in a step over all ranks, padding included, rounded up to whole rows; by default a batch of each rank
	NoPacking  bool // one example a row

	HeldOut float64 // the share of Data that is kept from training; by default 0.05, and none if negative
	Seed    uint64
}

// A Device is a *cuda.Device. It is passed as a value, so that a program that opens no GPU links no kernels for one.
type Device interface {
	machine.Holder
	Name() string
}

const defaultLength = 1024

func (c *Config) check() error {
	for name, n := range map[string]int{
		"Epochs": c.Epochs, "Steps": c.Steps, "MemoryLimit": c.MemoryLimit, "SaveEvery": int(c.SaveEvery),
		"Rank": c.Rank, "Length": c.Length, "Batch": c.Batch, "StepTokens": c.StepTokens,
	} {
		if n < 0 {
			return fmt.Errorf("%s is %d, which is negative", name, n)
		}
	}
	for name, x := range map[string]float64{"LearningRate": c.LearningRate, "WeightDecay": c.WeightDecay, "Alpha": c.Alpha, "Dropout": c.Dropout} {
		if !(x >= 0 && x < math.Inf(1)) {
			return fmt.Errorf("%s is %v; want a finite number that is not negative", name, x)
		}
	}
	switch {
	case c.Model == "":
		return errors.New("no Model is given")
	case c.Out == "":
		return errors.New("no Out folder is given")
	case c.Device != nil && machine.DeviceOf(c.Device) == nil:
		return errors.New("the Device is a nil pointer or empty; get one from cuda.Open, or leave it out for the CPU")
	case max(c.Batch, c.Epochs) > 1<<20:
		return fmt.Errorf("the Batch is %d and the Epochs are %d; the limit of each is %d", c.Batch, c.Epochs, 1<<20)
	case !(c.HeldOut < 1):
		return fmt.Errorf("HeldOut is %v; want a share below 1", c.HeldOut)
	case c.Full && (c.Merge || c.Rank != 0 || c.Alpha != 0 || c.Dropout != 0 || c.Targets != nil):
		return errors.New("a Full run trains no adapter, so it takes no Merge, Targets, Rank, Alpha or Dropout")
	case !slices.Contains([]tensor.Dtype{{}, tensor.Float32, half.BFloat16, half.Float16}, c.Dtype):
		return fmt.Errorf("the Dtype is %v; want float32, bfloat16 or float16", c.Dtype)
	}
	return nil
}

// setDefaults fills in all that does not depend on the model.
func (c *Config) setDefaults() {
	c.Epochs, c.Batch, c.HeldOut = cmp.Or(c.Epochs, 3), cmp.Or(c.Batch, 1), cmp.Or(c.HeldOut, 0.05)
	c.SaveEvery = cmp.Or(c.SaveEvery, 10*time.Minute)
	if c.Full {
		c.LearningRate = cmp.Or(c.LearningRate, 2e-5)
	} else {
		c.LearningRate, c.Rank = cmp.Or(c.LearningRate, 2e-4), cmp.Or(c.Rank, 16)
		c.Alpha = cmp.Or(c.Alpha, float64(2*c.Rank))
	}
	if c.Device != nil {
		c.Dtype = cmp.Or(c.Dtype, half.BFloat16)
	}
	c.Dtype = cmp.Or(c.Dtype, tensor.Float32)
}

package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/examples/gpt/model"
	"github.com/fusegrad/fusegrad/examples/internal/corpus"
	"github.com/fusegrad/fusegrad/examples/internal/device"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/ops/dist"
)

// session is one rank's run.
type session struct {
	options
	world *dist.World
	dev   device.Device
	say   func(format string, args ...any)

	activations tensor.Dtype
	vocabulary  corpus.Vocabulary
	data        *dataset
	gpt         *model.GPT
	saved       nn.Checkpoint
	history     []report
}

// record is what a checkpoint's metadata holds, as JSON.
type record struct {
	Recipe   recipe
	Words    []string
	Checksum uint32 // of the text
	History  []report
}

const recordKey = "gpt"

// open makes a new model, or the one that the checkpoint describes.
func (s *session) open() (err error) {
	var r record
	if s.resume || s.sampleOnly {
		if r, err = s.readRecord(); err != nil {
			return err
		}
	} else if _, err := os.Stat(s.checkpoint); !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s exists; go on from it with -resume, sample from it with -sample, or name another with -checkpoint", s.checkpoint)
	}
	if err := s.check(); err != nil {
		return err
	}
	s.vocabulary, s.history = corpus.VocabularyOf(r.Words), r.History
	if !s.sampleOnly {
		if s.data, s.vocabulary, err = load(s.text, s.Context); err != nil {
			return err
		}
		if s.resume && s.data.checksum != r.Checksum {
			return fmt.Errorf("%s was trained on another text than %s; name that one with -text", s.checkpoint, s.data.name)
		}
	}
	if s.activations, err = device.Dtype(s.Dtype); err != nil {
		return err
	}
	s.Vocabulary = len(s.vocabulary.Words)
	if s.gpt, err = model.New(s.Config, tensor.Float32, s.Seed); err != nil {
		return err
	}
	s.saved.Params = s.gpt.Params
	if s.sampleOnly {
		return s.saved.Load(s.checkpoint)
	}
	return nil
}

// readRecord also takes on the checkpoint's recipe.
func (s *session) readRecord() (r record, err error) {
	metadata, err := nn.ReadMetadata(s.checkpoint)
	if err != nil {
		return r, err
	}
	if json.Unmarshal([]byte(metadata[recordKey]), &r) != nil || len(r.Words) < 2 {
		return r, fmt.Errorf("%s was not saved by this program", s.checkpoint)
	}
	var settings recipe
	asked, flags := s.recipe, flag.NewFlagSet("", flag.ContinueOnError)
	settings.flags(flags)
	flags.VisitAll(func(f *flag.Flag) {
		settings = asked
		want := f.Value.String()
		settings = r.Recipe
		switch {
		case !s.given[f.Name] || f.Value.String() == want:
		case f.Name == "steps" || s.sampleOnly && (f.Name == "seed" || f.Name == "dtype"):
			err = errors.Join(err, f.Value.Set(want))
			r.Recipe = settings
		default:
			err = errors.Join(err, fmt.Errorf("-%s is %s, and %s has %v", f.Name, want, s.checkpoint, f.Value))
		}
	})
	s.recipe = r.Recipe
	return r, err
}

func (s *session) save() error {
	if s.world.Rank() > 0 {
		return nil
	}
	text, err := json.Marshal(record{s.recipe, s.vocabulary.Words, s.data.checksum, s.history})
	if err != nil {
		return err
	}
	s.saved.Metadata = map[string]string{recordKey: string(text)}
	return s.saved.Save(s.checkpoint)
}

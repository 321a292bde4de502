package finetune

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/tensorfile"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/nn"
	"github.com/fusegrad/fusegrad/nn/pretrained"
)

// The checkpoint has a folder of its own, since some tools take every safetensors file of a model for its weights.
const (
	checkpointFile = "checkpoint/state.safetensors"
	progressKey    = "finetune"
)

// progress is what a checkpoint's metadata holds, as JSON.
type progress struct {
	Recipe   Recipe
	Identity identity
	Started  time.Time
	Report   Report
}

// identity is what a resumed run must share with its checkpoint, beside the recipe.
type identity struct {
	Dtype       string
	Model, Data uint32 // checksums
}

func (s *session) checkpointPath() string { return filepath.Join(s.Out, checkpointFile) }

// readProgress returns nil for a new run, whose folder must hold no earlier work.
func (s *session) readProgress() (*progress, error) {
	if !s.Resume {
		s.started = time.Now()
		return nil, s.checkUnused()
	}
	metadata, err := nn.ReadMetadata(s.checkpointPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%s has no checkpoint to resume from", s.Out)
	}
	if err != nil {
		return nil, err
	}
	var p progress
	if json.Unmarshal([]byte(metadata[progressKey]), &p) != nil {
		return nil, fmt.Errorf("%s is not from a fine-tuning run", s.checkpointPath())
	}
	s.started = p.Started
	return &p, nil
}

func (s *session) checkUnused() error {
	if _, err := os.Stat(s.checkpointPath()); err == nil {
		return fmt.Errorf("%s holds an earlier run: resume it, or choose another folder", s.Out)
	}
	for _, name := range []string{"config.json", "adapter_config.json"} {
		if _, err := os.Stat(filepath.Join(s.Out, name)); err == nil {
			return fmt.Errorf("%s holds a model or an adapter already: choose another folder", s.Out)
		}
	}
	return nil
}

// takeUp notes what the run is made of, and checks that against the progress that it goes on from, if any.
func (s *session) takeUp(previous *progress) error {
	s.identity = identity{value.Name(s.Dtype), modelChecksum(s.model), s.data.checksum()}
	if previous == nil {
		return nil
	}
	// The batch only decides how a step is computed, so a run may go on with less memory or more ranks.
	previous.Recipe.Batch, previous.Recipe.Dtype = s.Batch, s.Dtype
	now, then := reflect.ValueOf(s.Recipe), reflect.ValueOf(previous.Recipe)
	for i := range now.NumField() {
		if fmt.Sprint(now.Field(i)) != fmt.Sprint(then.Field(i)) {
			return fmt.Errorf("cannot resume: %s is %v, and was %v", now.Type().Field(i).Name, now.Field(i), then.Field(i))
		}
	}
	switch was := previous.Identity; {
	case s.identity.Dtype != was.Dtype:
		return fmt.Errorf("cannot resume: Dtype is %s, and was %s", s.identity.Dtype, was.Dtype)
	case s.identity.Model != was.Model:
		return fmt.Errorf("cannot resume: %s is not the model that the run started from", s.Model)
	case s.identity.Data != was.Data:
		return errors.New("cannot resume: the data, the template or its variables have changed")
	}
	s.report.Losses, s.report.HeldOutBefore = previous.Report.Losses, previous.Report.HeldOutBefore
	return nil
}

// modelChecksum reads the start of each tensor, which tells models apart and maps in little.
func modelChecksum(model *pretrained.Model) (sum uint32) {
	for _, p := range model.Params().All() {
		weights := p.Value()
		data := kernel.Elements[byte](value.Spec{Dtype: weights.Dtype(), Shape: weights.Shape()}.Packed(weights))
		sum = crc32.Update(sum, crc32.IEEETable, data[:min(len(data), 1024)])
	}
	return sum
}

func (d *dataset) checksum() (sum uint32) {
	var data []byte
	for _, x := range slices.Concat(slices.Concat(d.training, d.heldOut)...) {
		data = data[:0]
		for i, id := range x.ids {
			if x.train[i] {
				id = ^id
			}
			data = binary.LittleEndian.AppendUint32(data, uint32(id))
		}
		sum = crc32.Update(sum, crc32.IEEETable, data)
	}
	return sum
}

// saveProgress writes the checkpoint and the plot. As with all files, only the first rank does.
func (s *session) saveProgress() error {
	if s.ranks.rank > 0 {
		return nil
	}
	text, err := json.Marshal(progress{s.Recipe, s.identity, s.started, s.report})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(s.checkpointPath()), 0o777); err != nil {
		return err
	}
	s.saved.Step, s.saved.Metadata = len(s.report.Losses), map[string]string{progressKey: string(text)}
	if err := s.saved.Save(s.checkpointPath()); err != nil {
		return err
	}
	return s.drawLoss()
}

// saveResult writes the progress, and the model or the adapter.
func (s *session) saveResult(ctx context.Context) error {
	if err := s.saveProgress(); err != nil || s.ranks.rank > 0 {
		return err
	}
	what, save := "the adapter", s.adapter.Save
	switch {
	case s.Full:
		what, save = "the model", s.model.Save
	case s.Merge:
		what, save = "the merged model", func(folder string) error { return s.saveMerged(ctx, folder) }
	}
	if err := save(s.Out); err != nil {
		return err
	}
	if s.Template != "" {
		if err := tensorfile.WriteFolder(s.Out, tensorfile.Contents{"chat_template.jinja": tensorfile.Bytes([]byte(s.Template))}); err != nil {
			return err
		}
	}
	s.say("saved %s in %s", what, s.Out)
	return nil
}

// saveMerged merges into a float32 copy, since a half type would round away most of a small update.
func (s *session) saveMerged(ctx context.Context, folder string) error {
	adapterFolder := filepath.Join(folder, "adapter")
	if err := s.adapter.Save(adapterFolder); err != nil {
		return err
	}
	model, err := pretrained.Load(ctx, s.Model, pretrained.WithDtype(tensor.Float32))
	if err != nil {
		return err
	}
	adapter, err := model.LoadAdapter(ctx, adapterFolder)
	if err != nil {
		return err
	}
	if err := model.Merge(adapter); err != nil {
		return err
	}
	return model.Save(folder)
}

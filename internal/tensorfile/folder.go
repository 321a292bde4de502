package tensorfile

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

// Contents gives the way to write each file of a folder, by its name with slashes.
type Contents map[string]func(io.Writer) error

// Bytes writes some data.
func Bytes(data []byte) func(io.Writer) error {
	return func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	}
}

// WriteFolder makes a folder that appears whole or not at all. In one that exists, it replaces
// no file until all are written, and leaves other files alone.
func WriteFolder(folder string, contents Contents) error {
	if folder == "" {
		return errors.New("the folder's name is empty")
	}
	folder, err := followLinks(filepath.Clean(folder))
	if err != nil {
		return err
	}
	_, err = os.Stat(folder)
	if !errors.Is(err, fs.ErrNotExist) {
		return replaceAll(folder, contents)
	}
	draft := folder + "." + rand.Text()[:8] + ".partial"
	err = replaceAll(draft, contents)
	if err == nil {
		err = rename(draft, folder)
	}
	return errors.Join(err, os.RemoveAll(draft))
}

// replaceAll replaces a link itself, and not its target: in the hub's cache that is a file which other revisions share.
func replaceAll(folder string, contents Contents) (err error) {
	names, drafts := slices.Sorted(maps.Keys(contents)), map[string]string{}
	defer func() {
		for _, draft := range drafts {
			err = errors.Join(err, os.Remove(draft))
		}
	}()
	for _, name := range names {
		path := filepath.Join(folder, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			return err
		}
		draft, err := writeBeside(path, contents[name])
		if err != nil {
			return err
		}
		drafts[name] = draft
	}
	for _, name := range names {
		if err := rename(drafts[name], filepath.Join(folder, name)); err != nil {
			return err
		}
		delete(drafts, name)
	}
	return nil
}

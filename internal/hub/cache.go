package hub

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/gofrs/flock"
)

// cache is one repository's files in huggingface_hub's layout:
//
//	root/.locks/folder/ETAG.lock
//	root/folder/blobs/ETAG               the contents
//	root/folder/snapshots/COMMIT/FILE    a link to them
//	root/folder/refs/REVISION            holds a commit
type cache struct{ root, folder string }

func (c cache) blob(etag string) string { return filepath.Join(c.root, c.folder, "blobs", etag) }

func (c cache) ref(revision string) string { return filepath.Join(c.root, c.folder, "refs", revision) }

func (c cache) snapshot(commit string) string {
	return filepath.Join(c.root, c.folder, "snapshots", commit)
}

// commit returns what a revision last stood for, or nothing.
func (c cache) commit(revision string) string {
	if commitPattern.MatchString(revision) {
		return revision
	}
	text, _ := os.ReadFile(c.ref(revision))
	return commitPattern.FindString(strings.TrimSpace(string(text)))
}

// find returns the snapshot of a revision, if that holds the part.
func (c cache) find(revision string, part Part) (string, error) {
	commit := c.commit(revision)
	if commit == "" || !exists(c.snapshot(commit)) {
		return "", missing(fmt.Sprintf("there is no such folder, nor a copy in the cache, %s", c.root))
	}
	if err := part.checkFolder(c.snapshot(commit)); err != nil {
		return "", fmt.Errorf("the copy in %s is not whole: %w", c.snapshot(commit), err)
	}
	return c.snapshot(commit), nil
}

func (c cache) setRef(revision, commit string) error {
	if c.commit(revision) == commit {
		return nil
	}
	path := c.ref(revision)
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	temporary := path + "." + rand.Text() + ".tmp"
	defer func() { _ = os.Remove(temporary) }()
	if err := os.WriteFile(temporary, []byte(commit), 0o666); err != nil {
		return err
	}
	return os.Rename(temporary, path)
}

// lock waits for any other process, Python's too, that is writing a blob. If it has to wait, it calls waiting first.
func (c cache) lock(ctx context.Context, etag string, waiting func()) (unlock func() error, err error) {
	folder := filepath.Join(c.root, ".locks", c.folder)
	if err := os.MkdirAll(folder, 0o777); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(folder, etag+".lock"), flock.SetPermissions(0o664), flock.SetFlag(os.O_CREATE|os.O_RDWR))
	locked, err := lock.TryLock()
	if !locked && err == nil {
		waiting()
		_, err = lock.TryLockContext(ctx, 50*time.Millisecond)
	}
	// Some cluster file systems have no locks. A download is verified on the disk, so they only save work.
	if errors.Is(err, errors.ErrUnsupported) {
		err = nil
	}
	return lock.Unlock, err
}

// link puts a blob in a snapshot.
func link(blob, path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) { // a link whose blob was deleted
		return err
	}
	target, err := filepath.Rel(filepath.Dir(path), blob)
	if err != nil {
		return err
	}
	// Windows allows most users only hard links. Where there are neither, nothing else refers to the blob.
	if os.Symlink(target, path) == nil || os.Link(blob, path) == nil || exists(path) {
		return nil
	}
	return os.Rename(blob, path)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

package hub

import (
	"context"
	"crypto/sha1"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/schollz/progressbar/v3"
)

// fetch puts a file in the snapshot of a commit, unless it is there.
func (r repository) fetch(ctx context.Context, commit, name string) (err error) {
	path := filepath.Join(r.cache.snapshot(commit), name)
	if exists(path) {
		return nil
	}
	f, err := r.describe(ctx, commit, name)
	if err != nil {
		return err
	}
	unlock, err := r.cache.lock(ctx, f.etag, func() { _, _ = fmt.Fprintf(r.progress, "%s: waiting for another download of it\n", name) })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, unlock()) }()
	if exists(path) {
		return nil
	}
	blob := r.cache.blob(f.etag)
	if !exists(blob) {
		if err := r.download(ctx, f, blob); err != nil {
			return err
		}
	}
	return link(blob, path)
}

var errDamaged = errors.New("the download is damaged")

// download gives the blob its name only once it is whole and verified. What was cut off stays for the next call.
func (c client) download(ctx context.Context, f remoteFile, blob string) error {
	if err := os.MkdirAll(filepath.Dir(blob), 0o777); err != nil {
		return err
	}
	partial := blob + ".incomplete"
	var err error
	for range 2 { // the fault may lie in the part that was kept from before
		err = c.complete(ctx, f, partial)
		if err == nil {
			return os.Rename(partial, blob)
		}
		if !errors.Is(err, errDamaged) && !errors.Is(err, errBadRange) {
			return err
		}
		if err := os.Remove(partial); err != nil {
			return err
		}
	}
	return err
}

// complete fetches what a partial file lacks, and verifies it all.
func (c client) complete(ctx context.Context, f remoteFile, partial string) (err error) {
	file, err := os.OpenFile(partial, os.O_CREATE|os.O_RDWR, 0o666)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	size, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	bar := c.newBar(f)
	defer func() { _ = bar.Exit() }()
	furthest := size
	err = c.retry(ctx, func() (progressed bool, err error) {
		if f.size >= 0 && size >= f.size {
			return false, nil
		}
		err = c.request(ctx, http.MethodGet, f.path, size, func(r *http.Response) (err error) {
			size, err = receive(r, f, file, size, bar)
			return err
		})
		progressed = size > furthest
		furthest = max(furthest, size)
		return progressed, err
	})
	if err != nil {
		return err
	}
	if err := f.verify(io.NewSectionReader(file, 0, size)); err != nil {
		return err
	}
	return file.Sync()
}

// receive writes an answer to a file that has some bytes, and returns how many it then has.
func receive(r *http.Response, f remoteFile, file *os.File, size int64, bar *progressbar.ProgressBar) (int64, error) {
	if r.StatusCode != http.StatusPartialContent { // the server starts again
		size = 0
		if err := file.Truncate(0); err != nil {
			return 0, err
		}
	} else if !strings.HasPrefix(r.Header.Get("Content-Range"), fmt.Sprintf("bytes %d-", size)) {
		return size, fmt.Errorf("%w: the server sent %q when asked to go on from byte %d", errDamaged, r.Header.Get("Content-Range"), size)
	}
	var body io.Reader = r.Body
	if f.size >= 0 {
		body = io.LimitReader(body, f.size-size+1) // one more shows that it is too long
	}
	_ = bar.Set64(size)
	n, err := io.Copy(io.MultiWriter(io.NewOffsetWriter(file, size), counter{bar}), body)
	if err == nil && size+n < f.size {
		err = transient{fmt.Errorf("the download was cut off after %d of %d bytes", size+n, f.size)}
	}
	return size + n, err
}

var sha256Pattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

// verify compares contents with the ETag. That of a large file is its SHA-256, and that of a small one its hash in git.
// A mirror may use another kind, which leaves only the size to check.
func (f remoteFile) verify(contents *io.SectionReader) error {
	if f.size >= 0 && contents.Size() != f.size {
		return fmt.Errorf("%w: it has %d bytes, and the hub says %d", errDamaged, contents.Size(), f.size)
	}
	var h hash.Hash
	switch {
	case sha256Pattern.MatchString(f.etag):
		h = sha256.New()
	case commitPattern.MatchString(f.etag):
		h = sha1.New()
		_, _ = fmt.Fprintf(h, "blob %d\x00", contents.Size())
	default:
		return nil
	}
	if _, err := io.Copy(h, contents); err != nil {
		return err
	}
	if sum := hex.EncodeToString(h.Sum(nil)); sum != f.etag {
		return fmt.Errorf("%w: its hash is %s, and the hub says %s", errDamaged, sum, f.etag)
	}
	return nil
}

// newBar shows the progress of a file that is large enough to wait for.
func (c client) newBar(f remoteFile) *progressbar.ProgressBar {
	out := c.progress
	if f.size < 1<<20 {
		out = io.Discard
	}
	return progressbar.NewOptions64(max(f.size, 1),
		progressbar.OptionSetWriter(out), progressbar.OptionSetDescription(f.name), progressbar.OptionSetWidth(20),
		progressbar.OptionShowBytes(true), progressbar.OptionShowTotalBytes(true), progressbar.OptionShowCount(),
		progressbar.OptionThrottle(500*time.Millisecond), progressbar.OptionOnCompletion(sync.OnceFunc(func() { _, _ = fmt.Fprintln(out) })))
}

// counter moves a bar, whose own failures are no reason to stop a download.
type counter struct{ bar *progressbar.ProgressBar }

func (c counter) Write(p []byte) (int, error) {
	_ = c.bar.Add(len(p))
	return len(p), nil
}

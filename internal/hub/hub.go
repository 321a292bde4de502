// Package hub finds the files of a pretrained model: in a folder, or on the
// Hugging Face hub, through the cache that Python's huggingface_hub keeps.
// docs/hub.md gives the layout and the environment variables.
package hub

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// Folder returns a folder that holds a part of source, which is a folder itself
// or name[@revision] on the hub. Its files may be symbolic links.
// If the source or a file that it needs is missing, the error wraps [fs.ErrNotExist].
func Folder(ctx context.Context, source string, part Part) (string, error) {
	return folderOf(ctx, source, part, func(string) error { return nil })
}

// ModelFolder is [Folder] for a [Model]. In a download, accept gets the path of the configuration
// before any weights are fetched, so that it can spare the user gigabytes which are of no use.
func ModelFolder(ctx context.Context, source string, accept func(config string) error) (string, error) {
	return folderOf(ctx, source, Model, accept)
}

func folderOf(ctx context.Context, source string, part Part, accept func(config string) error) (string, error) {
	if source == "" {
		return "", errors.New("the source is empty; want a folder, or a name on the hub such as openai-community/gpt2")
	}
	folder, err := find(ctx, source, part, accept)
	if err != nil {
		return "", fmt.Errorf("%s: %w", source, err)
	}
	return folder, nil
}

func find(ctx context.Context, source string, part Part, accept func(config string) error) (string, error) {
	info, err := os.Stat(source)
	switch {
	case err == nil && info.IsDir():
		return source, part.checkFolder(source)
	case err == nil:
		return "", errors.New("it is a file; give the folder that holds it")
	case errors.Is(err, fs.ErrPermission):
		return "", err
	}
	name, revision, err := parseSource(source)
	if err != nil {
		return "", err
	}
	s, err := readSettings()
	if err != nil {
		return "", err
	}
	return newRepository(s, name).snapshot(ctx, revision, part, accept)
}

// missing is a message that counts as fs.ErrNotExist.
type missing string

func (m missing) Error() string { return string(m) }
func (missing) Unwrap() error   { return fs.ErrNotExist }

var (
	namePattern   = regexp.MustCompile(`^(\w([\w.-]{0,94}\w)?/)?\w([\w.-]{0,94}\w)?$`)
	commitPattern = regexp.MustCompile(`^[0-9a-f]{40}$`)
)

func parseSource(source string) (name, revision string, err error) {
	name, revision, found := strings.Cut(source, "@")
	if !found {
		revision = "main"
	}
	// "--" stands for the slash in the cache, so two names would share a folder.
	if !namePattern.MatchString(name) || strings.Contains(name, "--") || strings.Contains(name, "..") {
		return "", "", missing("there is no such folder, and a name on the hub has the form owner/model or owner/model@revision")
	}
	if !isLocal(revision) {
		return "", "", fmt.Errorf("the revision is %q; want a branch, a tag or a commit", revision)
	}
	return name, revision, nil
}

// isLocal reports whether a name with slashes stays inside its folder, on every system.
func isLocal(name string) bool {
	return fs.ValidPath(name) && name != "." && !strings.ContainsAny(name, "\\:\x00")
}

// repository is one model on the hub, with its place in the cache.
type repository struct {
	client
	cache cache
}

func newRepository(s settings, name string) repository {
	return repository{newClient(s, name), cache{s.cache, "models--" + strings.ReplaceAll(name, "/", "--")}}
}

// snapshot brings the cache up to date with a revision. Like Python, it makes do with the cache if the hub fails.
func (r repository) snapshot(ctx context.Context, revision string, part Part, accept func(config string) error) (string, error) {
	if r.offline {
		folder, err := r.cache.find(revision, part)
		if err != nil {
			return "", fmt.Errorf("the hub is switched off by HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE, and %w", err)
		}
		return folder, nil
	}
	cached, cacheErr := r.cache.find(revision, part)
	if cacheErr == nil {
		r.attempts = 1 // there is no call to wait for a hub that is down
	}
	commit, files, err := r.list(ctx, revision)
	if err != nil && cacheErr == nil && ctx.Err() == nil {
		slog.Warn("using the cached copy, which may be out of date", "model", r.name, "cause", err)
		return cached, nil
	}
	if err != nil {
		return "", err
	}
	r.attempts = mostAttempts
	folder := r.cache.snapshot(commit)
	err = part.gather(folder, files, func(file string) error {
		if err := r.fetch(ctx, commit, file); err != nil || file != modelConfig {
			return err
		}
		return accept(filepath.Join(folder, file))
	})
	if err != nil {
		return "", err
	}
	// Last, so that an update which is cut off leaves the old snapshot in use. The cache may be read-only.
	if err := r.cache.setRef(revision, commit); err != nil {
		slog.Warn("the cache will not find this revision offline", "model", r.name, "cause", err)
	}
	return folder, nil
}

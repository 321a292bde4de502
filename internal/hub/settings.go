package hub

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"
)

// settings are what huggingface_hub reads from the environment, with its defaults.
type settings struct {
	endpoint *url.URL
	cache    string
	token    string
	offline  bool
	patience time.Duration // for the next byte from a server
	progress io.Writer
}

const defaultPatience = 30 * time.Second

func readSettings() (s settings, err error) {
	endpoint := strings.TrimRight(cmp.Or(os.Getenv("HF_ENDPOINT"), "https://huggingface.co"), "/")
	s.endpoint, err = url.Parse(endpoint)
	if err != nil || s.endpoint.Host == "" || s.endpoint.Scheme != "http" && s.endpoint.Scheme != "https" {
		return s, fmt.Errorf("HF_ENDPOINT is %q; want an address such as https://huggingface.co", endpoint)
	}
	home := cmp.Or(os.Getenv("HF_HOME"), filepath.Join(cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache"), "huggingface"))
	s.cache, err = expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"), filepath.Join(home, "hub")))
	if err != nil {
		return s, fmt.Errorf("there is no place for the cache; set HF_HOME: %w", err)
	}
	s.offline = isTrue(cmp.Or(os.Getenv("HF_HUB_OFFLINE"), os.Getenv("TRANSFORMERS_OFFLINE")))
	s.patience = defaultPatience
	if text := os.Getenv("HF_HUB_DOWNLOAD_TIMEOUT"); text != "" {
		seconds, err := strconv.ParseUint(text, 10, 31)
		if err != nil {
			return s, fmt.Errorf("HF_HUB_DOWNLOAD_TIMEOUT is %q; want a whole number of seconds", text)
		}
		s.patience = cmp.Or(time.Duration(seconds)*time.Second, defaultPatience)
	}
	s.progress = os.Stderr
	if isTrue(os.Getenv("HF_HUB_DISABLE_PROGRESS_BARS")) {
		s.progress = io.Discard
	}
	if !s.offline && !isTrue(os.Getenv("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
		s.token, err = readToken(home)
	}
	return s, err
}

func isTrue(value string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(value))
}

// expand replaces variables and a leading ~, for paths that no shell has seen. As in Python, unset variables stay.
func expand(path string) (string, error) {
	path = os.Expand(path, func(name string) string { return cmp.Or(os.Getenv(name), "$"+name) })
	if path != "~" && !strings.HasPrefix(filepath.ToSlash(path), "~/") {
		return path, nil
	}
	home, err := os.UserHomeDir()
	return filepath.Join(home, path[1:]), err
}

func readToken(home string) (string, error) {
	if token := strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))); token != "" {
		return token, nil
	}
	path, err := expand(cmp.Or(os.Getenv("HF_TOKEN_PATH"), filepath.Join(home, "token")))
	if err != nil {
		return "", nil //nolint:nilerr // a user without a home has stored no token
	}
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	if err != nil {
		return "", fmt.Errorf("reading the stored token: %w", err)
	}
	defer func() { _ = file.Close() }()
	token, err := io.ReadAll(withoutBOM(file))
	return strings.TrimSpace(string(token)), err
}

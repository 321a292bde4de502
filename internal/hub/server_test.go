package hub

import (
	"crypto/sha1"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

const (
	name       = "owner/model"
	mainCommit = "1111111111111111111111111111111111111111"
	oldCommit  = "2222222222222222222222222222222222222222"
)

var weights = strings.Repeat("0123456789abcdef", 1<<12)

// server imitates the hub, and the storage on another host to which that sends requests for weights.
type server struct {
	hub, storage *httptest.Server
	home         string

	mu        sync.Mutex
	revisions map[string]string
	files     map[string]map[string]string // by commit and name
	// intercept, if set, may answer in the place of either host.
	intercept func(w http.ResponseWriter, r *http.Request) (answered bool)
	requests  []*http.Request
}

// newServer also makes it the hub, with an empty cache and none of the user's settings.
func newServer(t *testing.T) *server {
	s := &server{
		home:      t.TempDir(),
		revisions: map[string]string{"main": mainCommit, "refs/pr/1": oldCommit, oldCommit: oldCommit},
		files: map[string]map[string]string{
			mainCommit: {
				"config.json": "new", "model.safetensors": weights, "pytorch_model.bin": "pickle", "onnx/config.json": "other",
				"tokenizer.json": "tokens", "additional_chat_templates/tool use.jinja": "template",
			},
			oldCommit: {"config.json": "old", "model.safetensors": weights},
		},
	}
	routes := http.NewServeMux()
	routes.HandleFunc("/api/models/"+name+"/revision/{revision}", s.list)
	routes.HandleFunc("/"+name+"/resolve/{commit}/{file...}", s.resolve)
	routes.HandleFunc("/storage/{commit}/{file...}", s.send)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.mu.Lock()
		s.requests = append(s.requests, r)
		intercept := s.intercept
		s.mu.Unlock()
		if intercept == nil || !intercept(w, r) {
			routes.ServeHTTP(w, r)
		}
	})
	s.hub, s.storage = httptest.NewServer(handler), httptest.NewServer(handler)
	t.Cleanup(s.hub.Close)
	t.Cleanup(s.storage.Close)

	for _, setting := range os.Environ() {
		variable, _, _ := strings.Cut(setting, "=")
		if strings.HasPrefix(variable, "HF_") || strings.HasPrefix(variable, "HUGGING") || variable == "TRANSFORMERS_OFFLINE" {
			t.Setenv(variable, "")
		}
	}
	t.Setenv("HF_ENDPOINT", s.hub.URL+"/")
	t.Setenv("HF_HOME", s.home)
	t.Setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
	pause := firstPause
	firstPause = time.Millisecond
	t.Cleanup(func() { firstPause = pause })
	return s
}

func (s *server) list(w http.ResponseWriter, r *http.Request) {
	commit := s.revisions[r.PathValue("revision")]
	if commit == "" {
		refuse(w, http.StatusNotFound, "RevisionNotFound")
		return
	}
	var siblings []map[string]string
	for file := range s.files[commit] {
		siblings = append(siblings, map[string]string{"rfilename": file})
	}
	_ = json.NewEncoder(w).Encode(map[string]any{"sha": commit, "siblings": siblings})
}

func (s *server) resolve(w http.ResponseWriter, r *http.Request) {
	commit, file := r.PathValue("commit"), r.PathValue("file")
	contents, found := s.files[commit][file]
	w.Header().Set("X-Repo-Commit", commit)
	switch {
	case !found:
		http.NotFound(w, r)
	case strings.HasSuffix(file, ".safetensors"):
		w.Header().Set("X-Linked-Etag", `"`+largeHash(contents)+`"`)
		w.Header().Set("X-Linked-Size", fmt.Sprint(len(contents)))
		http.Redirect(w, r, s.storage.URL+"/storage/"+commit+"/"+file, http.StatusFound)
	case file == "config.json": // within the hub, and with no size
		w.Header().Set("X-Linked-Etag", `"`+gitHash(contents)+`"`)
		http.Redirect(w, r, "/storage/"+commit+"/"+file, http.StatusTemporaryRedirect)
	default:
		w.Header().Set("Etag", `W/"`+gitHash(contents)+`"`)
		s.send(w, r)
	}
}

func (s *server) send(w http.ResponseWriter, r *http.Request) {
	http.ServeContent(w, r, "", time.Time{}, strings.NewReader(s.files[r.PathValue("commit")][r.PathValue("file")]))
}

func refuse(w http.ResponseWriter, status int, code string) {
	w.Header().Set("X-Error-Code", code)
	w.WriteHeader(status)
}

func largeHash(contents string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(contents))) }

func gitHash(contents string) string {
	return fmt.Sprintf("%x", sha1.Sum(fmt.Appendf(nil, "blob %d\x00%s", len(contents), contents)))
}

// onWeights has answer take the requests for the contents of weights.
func (s *server) onWeights(answer func(w http.ResponseWriter, r *http.Request) bool) {
	s.on(func(w http.ResponseWriter, r *http.Request) bool { return s.isStorage(r) && answer(w, r) })
}

func (s *server) on(intercept func(w http.ResponseWriter, r *http.Request) bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = intercept
}

func (s *server) isStorage(r *http.Request) bool { return "http://"+r.Host == s.storage.URL }

// takeRequests returns the requests since its last call.
func (s *server) takeRequests() (requests []*http.Request) {
	s.mu.Lock()
	defer s.mu.Unlock()
	requests, s.requests = s.requests, nil
	return requests
}

// takeRanges returns the Range header of each request for weights since its last call.
func (s *server) takeRanges() (ranges []string) {
	for _, r := range s.takeRequests() {
		if s.isStorage(r) {
			ranges = append(ranges, r.Header.Get("Range"))
		}
	}
	return ranges
}

func (s *server) cached(path ...string) string {
	return filepath.Join(s.home, "hub", "models--owner--model", filepath.Join(path...))
}

// sendHalf breaks the connection in the middle of the weights.
func sendHalf(w http.ResponseWriter) {
	w.Header().Set("Content-Length", fmt.Sprint(len(weights)))
	_, _ = w.Write([]byte(weights[:len(weights)/2]))
	_ = http.NewResponseController(w).Flush()
}

func contentsOf(t *testing.T, folder string) map[string]string {
	t.Helper()
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(os.DirFS(folder), ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		contents, err := os.ReadFile(filepath.Join(folder, path))
		files[path] = string(contents)
		return err
	}))
	return files
}

func write(t *testing.T, folder string, files map[string]string) string {
	t.Helper()
	for file, contents := range files {
		path := filepath.Join(folder, file)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o777))
		require.NoError(t, os.WriteFile(path, []byte(contents), 0o666))
	}
	return folder
}

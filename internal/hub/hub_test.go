package hub

import (
	"context"
	"fmt"
	"io/fs"
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func get(t *testing.T, source string, part Part) map[string]string {
	t.Helper()
	folder, err := Folder(t.Context(), source, part)
	require.NoError(t, err)
	return contentsOf(t, folder)
}

func failure(t *testing.T, source string, part Part) error {
	t.Helper()
	_, err := Folder(t.Context(), source, part)
	require.Error(t, err)
	return err
}

func TestTheCacheHasPythonsLayout(t *testing.T) {
	s := newServer(t)
	want := map[string]string{"config.json": "new", "tokenizer.json": "tokens", "additional_chat_templates/tool use.jinja": "template"}
	require.Equal(t, want, get(t, name, Tokenizer))
	want["model.safetensors"] = weights
	require.Equal(t, want, get(t, name, Model))

	require.Equal(t, want, contentsOf(t, s.cached("snapshots", mainCommit)))
	require.Equal(t, map[string]string{"main": mainCommit}, contentsOf(t, s.cached("refs")))
	require.Equal(t, map[string]string{
		gitHash("new"): "new", gitHash("tokens"): "tokens", gitHash("template"): "template", largeHash(weights): weights,
	}, contentsOf(t, s.cached("blobs")))
	target, err := os.Readlink(s.cached("snapshots", mainCommit, "model.safetensors"))
	require.NoError(t, err)
	require.Equal(t, filepath.Join("..", "..", "blobs", largeHash(weights)), target)
	require.FileExists(t, filepath.Join(s.home, "hub", ".locks", "models--owner--model", largeHash(weights)+".lock"))

	s.takeRequests()
	require.Equal(t, want, get(t, name, Model))
	require.Len(t, s.takeRequests(), 1, "a warm cache asks only for the commit")

	require.NoError(t, os.Remove(s.cached("blobs", largeHash(weights))))
	require.Equal(t, want, get(t, name, Model), "a deleted blob comes again")
}

func TestARefusedConfigurationSparesTheWeights(t *testing.T) {
	s := newServer(t)
	_, err := ModelFolder(t.Context(), name, func(config string) error {
		text, err := os.ReadFile(config)
		require.NoError(t, err)
		return fmt.Errorf("%s is not for us", text)
	})
	require.ErrorContains(t, err, "new is not for us")
	require.Empty(t, s.takeRanges())
}

func TestRevisionsShareBlobs(t *testing.T) {
	s := newServer(t)
	require.Equal(t, "new", get(t, name, Model)["config.json"])
	require.Equal(t, "old", get(t, name+"@refs/pr/1", Model)["config.json"])
	require.Equal(t, "old", get(t, name+"@"+oldCommit, Model)["config.json"])
	require.Len(t, s.takeRanges(), 1)
	require.Equal(t, map[string]string{"main": mainCommit, "refs/pr/1": oldCommit}, contentsOf(t, s.cached("refs")))

	s.revisions["main"] = oldCommit
	require.Equal(t, "old", get(t, name, Model)["config.json"], "a branch is followed")
	require.ErrorContains(t, failure(t, name+"@v9", Model), "no such revision")
}

func TestShardsAndAdapters(t *testing.T) {
	s := newServer(t)
	sharded := map[string]string{
		"config.json": "{}", "a.safetensors": "A", "b.safetensors": "B",
		shardIndex: `{"weight_map": {"x": "a.safetensors", "y": "b.safetensors", "z": "a.safetensors"}}`,
	}
	s.files[mainCommit] = maps.Clone(sharded)
	s.files[mainCommit]["consolidated.safetensors"] = "unwanted"
	require.Equal(t, sharded, get(t, name, Model))

	s.files[oldCommit] = map[string]string{adapterConfig: "{}", adapterWeights: "AB"}
	require.Equal(t, s.files[oldCommit], get(t, name+"@refs/pr/1", Adapter))

	require.NoError(t, os.Remove(s.cached("snapshots", mainCommit, "b.safetensors")))
	t.Setenv("HF_HUB_OFFLINE", "1")
	require.ErrorContains(t, failure(t, name, Model), "is not whole: b.safetensors: the file is missing")
}

func TestTheCacheServesWithoutTheHub(t *testing.T) {
	s := newServer(t)
	t.Setenv("HF_HUB_OFFLINE", "yes")
	require.ErrorContains(t, failure(t, name, Model), "HF_HUB_OFFLINE")
	write(t, s.cached(), map[string]string{
		"refs/main": oldCommit, "snapshots/" + oldCommit + "/config.json": "old", "snapshots/" + oldCommit + "/model.safetensors": weights,
	})
	require.Equal(t, s.files[oldCommit], get(t, name, Model))
	require.Empty(t, s.takeRequests())

	t.Setenv("HF_HUB_OFFLINE", "0")
	s.on(func(w http.ResponseWriter, _ *http.Request) bool { refuse(w, http.StatusBadGateway, ""); return true })
	require.Equal(t, s.files[oldCommit], get(t, name, Model))
	require.Len(t, s.takeRequests(), 1)
	require.ErrorContains(t, failure(t, name, Tokenizer), "502 Bad Gateway; try again later")
	require.Len(t, s.takeRequests(), mostAttempts)
}

func TestADownloadGoesOnWhereItWasCutOff(t *testing.T) {
	second := fmt.Sprintf("bytes=%d-", len(weights)/2)
	t.Run("in one call", func(t *testing.T) {
		s := newServer(t)
		s.onWeights(func(w http.ResponseWriter, r *http.Request) bool {
			if r.Header.Get("Range") != "" {
				return false
			}
			sendHalf(w)
			return true
		})
		require.Equal(t, weights, get(t, name, Model)["model.safetensors"])
		require.Equal(t, []string{"", second}, s.takeRanges())
	})
	t.Run("after Ctrl-C", func(t *testing.T) {
		s := newServer(t)
		get(t, name+"@refs/pr/1", Model)
		require.NoError(t, os.Remove(s.cached("blobs", largeHash(weights))))
		write(t, s.cached(), map[string]string{"refs/main": oldCommit})
		ctx, cancel := context.WithCancel(t.Context())
		s.onWeights(func(w http.ResponseWriter, _ *http.Request) bool {
			sendHalf(w)
			assert.Eventually(t, func() bool {
				info, err := os.Stat(s.cached("blobs", largeHash(weights)+".incomplete"))
				return err == nil && info.Size() == int64(len(weights)/2)
			}, time.Minute, time.Millisecond)
			cancel()
			return true
		})
		_, err := Folder(ctx, name, Model)
		require.ErrorIs(t, err, context.Canceled)
		require.NoFileExists(t, s.cached("blobs", largeHash(weights)))
		require.Equal(t, oldCommit, contentsOf(t, s.cached("refs"))["main"])

		s.on(nil)
		s.takeRequests()
		require.Equal(t, weights, get(t, name, Model)["model.safetensors"])
		require.Equal(t, []string{second}, s.takeRanges())
	})
	t.Run("after a silence", func(t *testing.T) {
		s := newServer(t)
		t.Setenv("HF_HUB_DOWNLOAD_TIMEOUT", "1")
		s.onWeights(func(w http.ResponseWriter, r *http.Request) bool {
			if r.Header.Get("Range") != "" {
				return false
			}
			sendHalf(w)
			<-r.Context().Done()
			return true
		})
		require.Equal(t, weights, get(t, name, Model)["model.safetensors"])
	})
	t.Run("from a server that knows no ranges", func(t *testing.T) {
		s := newServer(t)
		write(t, s.cached("blobs"), map[string]string{largeHash(weights) + ".incomplete": weights[:100]})
		s.onWeights(func(w http.ResponseWriter, _ *http.Request) bool { _, _ = w.Write([]byte(weights)); return true })
		require.Equal(t, weights, get(t, name, Model)["model.safetensors"])
		require.Len(t, s.takeRanges(), 1)
	})
	t.Run("unless the first part is damaged", func(t *testing.T) {
		s := newServer(t)
		write(t, s.cached("blobs"), map[string]string{largeHash(weights) + ".incomplete": "wrong", gitHash("new") + ".incomplete": "too long"})
		files := get(t, name, Model)
		require.Equal(t, weights, files["model.safetensors"])
		require.Equal(t, "new", files["config.json"])
		require.Equal(t, []string{"bytes=5-", ""}, s.takeRanges())
	})
}

func TestNoBadFileEntersTheCache(t *testing.T) {
	for message, bad := range map[string]struct{ file, contents string }{
		"model.safetensors: the download is damaged: its hash": {"model.safetensors", "x" + weights[1:]},
		"config.json: the download is damaged: its hash":       {"config.json", "<html>"},
		"it has 65537 bytes, and the hub says 65536":           {"model.safetensors", weights + weights},
		"cut off after 10 of 65536 bytes":                      {"model.safetensors", weights[:10]},
	} {
		t.Run(message, func(t *testing.T) {
			s := newServer(t)
			s.on(func(w http.ResponseWriter, r *http.Request) bool {
				if r.URL.Path != "/storage/"+mainCommit+"/"+bad.file {
					return false
				}
				_, _ = w.Write([]byte(bad.contents))
				return true
			})
			require.ErrorContains(t, failure(t, name, Model), message)
			require.NoFileExists(t, s.cached("snapshots", mainCommit, bad.file))
			for blob, contents := range contentsOf(t, s.cached("blobs")) {
				if !strings.HasSuffix(blob, ".incomplete") {
					require.Equal(t, gitHash(contents), blob)
				}
			}
		})
	}
}

func TestSeveralCallersDownloadOnce(t *testing.T) {
	s := newServer(t)
	var callers sync.WaitGroup
	var asked atomic.Int32
	s.on(func(_ http.ResponseWriter, r *http.Request) bool {
		if r.Method == http.MethodHead && strings.HasSuffix(r.URL.Path, "model.safetensors") {
			asked.Add(1)
		}
		if s.isStorage(r) {
			assert.Eventually(t, func() bool { return asked.Load() == 4 }, time.Minute, time.Millisecond)
		}
		return false
	})
	for range 4 {
		callers.Go(func() {
			_, err := Folder(t.Context(), name, Model)
			assert.NoError(t, err)
		})
	}
	callers.Wait()
	require.Len(t, s.takeRanges(), 1)
	require.Equal(t, weights, get(t, name, Model)["model.safetensors"])
}

func TestTheTokenGoesToTheHubAlone(t *testing.T) {
	for want, setting := range map[string][2]string{
		"Bearer stored": {"HF_TOKEN", ""},
		"Bearer given":  {"HF_TOKEN", " given\n"},
		"":              {"HF_HUB_DISABLE_IMPLICIT_TOKEN", "true"},
	} {
		t.Run(want, func(t *testing.T) {
			s := newServer(t)
			write(t, s.home, map[string]string{"token": "\ufeffstored\r\n"})
			t.Setenv(setting[0], setting[1])
			get(t, name, Model)
			seen := map[bool]string{}
			for _, r := range s.takeRequests() {
				seen[s.isStorage(r)] = r.Header.Get("Authorization")
				require.Equal(t, map[bool]string{false: want}[s.isStorage(r)], seen[s.isStorage(r)], r.URL)
			}
			require.Len(t, seen, 2)
		})
	}
}

func TestTheCachesPlace(t *testing.T) {
	s := newServer(t)
	t.Setenv("HOME", s.home)
	t.Setenv("USERPROFILE", s.home)
	for _, c := range []struct{ variable, value, want string }{
		{"HF_HOME", "~/a", "a/hub"},
		{"HUGGINGFACE_HUB_CACHE", "$HOME/b", "b"},
		{"HF_HUB_CACHE", filepath.Join(s.home, "c"), "c"},
	} {
		t.Setenv(c.variable, c.value)
		folder, err := Folder(t.Context(), name, Tokenizer)
		require.NoError(t, err)
		require.Equal(t, filepath.Join(s.home, c.want, "models--owner--model", "snapshots", mainCommit), folder)
	}
}

func TestProgressIsShown(t *testing.T) {
	s := newServer(t)
	s.files[mainCommit]["model.safetensors"] = strings.Repeat(weights, 20)
	settings, err := readSettings()
	require.NoError(t, err)
	var shown strings.Builder
	settings.progress = &shown
	_, err = newRepository(settings, name).snapshot(t.Context(), "main", Model, func(string) error { return nil })
	require.NoError(t, err)
	require.Contains(t, shown.String(), "model.safetensors 100%")
	require.Equal(t, 1, strings.Count(shown.String(), "\n"))
}

func TestNoNameLeavesItsFolder(t *testing.T) {
	for _, shard := range []string{"../out.safetensors", "/out.safetensors", "a/../../out.safetensors", `..\out.safetensors`, "C:out.safetensors", ""} {
		s := newServer(t)
		s.files[mainCommit] = map[string]string{"config.json": "{}", shardIndex: fmt.Sprintf(`{"weight_map": {"x": %q}}`, shard), shard: "A"}
		require.ErrorContains(t, failure(t, name, Model), "leads out of the folder")
		require.Empty(t, s.takeRanges())
		require.ErrorContains(t, failure(t, s.cached("snapshots", mainCommit), Model), "leads out of the folder")
	}

	s := newServer(t)
	s.revisions["main"] = "../out"
	require.ErrorContains(t, failure(t, name, Model), `gives "../out" as the commit`)
	s.revisions["main"] = mainCommit
	s.on(func(w http.ResponseWriter, r *http.Request) bool {
		w.Header().Set("Etag", `"../out"`)
		return r.Method == http.MethodHead
	})
	require.ErrorContains(t, failure(t, name, Model), `gives "../out" as its ETag`)
	require.ErrorContains(t, failure(t, name+"@../out", Model), `the revision is "../out"`)
	require.Empty(t, contentsOf(t, s.home))
}

func TestRefusalsSayWhatToDo(t *testing.T) {
	for message, c := range map[string]struct {
		path, code, token string
		status            int
	}{
		"gated; accept its terms at http://127.0.0.1":      {"/resolve/", "GatedRepo", "", http.StatusUnauthorized},
		"owner/model, and check that your token":           {"/resolve/", "GatedRepo", "secret", http.StatusForbidden},
		"has no such model (401 Unauthorized); check the":  {"/api/", "", "", http.StatusUnauthorized},
		"if it is private, set HF_TOKEN":                   {"/api/", "RepoNotFound", "", http.StatusNotFound},
		"refuses it (403 Forbidden); check the name":       {"/api/", "", "", http.StatusForbidden},
		"tokenizer.json: the hub does not have this file":  {"tokenizer.json", "", "", http.StatusNotFound},
		"gives no list of the model's files; check HF_END": {"/api/", "", "", http.StatusOK},
	} {
		t.Run(message, func(t *testing.T) {
			s := newServer(t)
			t.Setenv("HF_TOKEN", c.token)
			s.on(func(w http.ResponseWriter, r *http.Request) bool {
				if !strings.Contains(r.URL.Path, c.path) {
					return false
				}
				refuse(w, c.status, c.code)
				return true
			})
			err := failure(t, name, Model)
			require.ErrorContains(t, err, message)
			require.NotContains(t, err.Error(), "secret")
		})
	}
}

func TestWhatIsMissingIsNamed(t *testing.T) {
	for message, c := range map[string]struct {
		part  Part
		files string
	}{
		"only pickled weights":                   {Model, "config.json pytorch_model-00001-of-00002.bin"},
		"GGUF":                                   {Model, "model-q4.gguf"},
		"is an adapter":                          {Model, "adapter_config.json adapter_model.safetensors"},
		"no config.json":                         {Model, "model.safetensors"},
		"neither model.safetensors nor":          {Model, "config.json"},
		"no tokenizer.json, only an older":       {Tokenizer, "tokenizer.model"},
		"no adapter_config.json":                 {Adapter, "config.json model.safetensors"},
		"no adapter_model.safetensors, only pic": {Adapter, "adapter_config.json adapter_model.bin"},
	} {
		s := newServer(t)
		clear(s.files[mainCommit])
		for file := range strings.FieldsSeq(c.files) {
			s.files[mainCommit][file] = "contents"
		}
		for _, source := range []string{name, write(t, t.TempDir(), s.files[mainCommit])} {
			err := failure(t, source, c.part)
			require.ErrorContains(t, err, message)
			require.ErrorIs(t, err, fs.ErrNotExist)
		}
		require.Len(t, s.takeRequests(), 1, "nothing is downloaded in vain")
	}
}

func TestFolders(t *testing.T) {
	s := newServer(t)
	t.Chdir(t.TempDir())
	write(t, name, map[string]string{"config.json": "local", "model.safetensors": "local"})
	require.Equal(t, "local", get(t, name, Model)["config.json"], "a folder comes before a name")
	require.ErrorContains(t, failure(t, name+"/config.json", Model), "give the folder that holds it")
	write(t, name, map[string]string{"model.safetensors": "version https://git-lfs.github.com/spec/v1\n"})
	require.ErrorContains(t, failure(t, name, Model), "git lfs pull")
	for _, source := range []string{"./absent", "a/b/c", "a--b", "../a", filepath.Join(s.home, "absent")} {
		require.ErrorIs(t, failure(t, source, Model), fs.ErrNotExist)
	}
	require.ErrorContains(t, failure(t, "", Model), "empty")
	require.Empty(t, s.takeRequests())
}

func FuzzNames(f *testing.F) {
	f.Add("owner/model@refs/pr/1", `{"weight_map": {"x": "a.safetensors"}}`)
	f.Add("a@../b", `{"weight_map": {"x": "../a"}}`)
	f.Fuzz(func(t *testing.T, source, index string) {
		if name, revision, err := parseSource(source); err == nil {
			require.True(t, filepath.IsLocal(name) && filepath.IsLocal(revision))
		}
		shards, _ := parseShards(strings.NewReader(index))
		_ = provideAll(shards, func(file string) error {
			require.True(t, filepath.IsLocal(file))
			return nil
		})
	})
}

package hub

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"
)

const (
	mostAttempts    = 5
	mostRedirects   = 10
	maxListingBytes = 64 << 20
	linkedEtag      = "X-Linked-Etag"
)

// firstPause is the time before a second attempt. It doubles with each further one.
var firstPause = 500 * time.Millisecond

// client asks the hub about one repository.
type client struct {
	settings
	name     string
	attempts int
	http     *http.Client
}

func newClient(s settings, name string) client {
	return client{s, name, mostAttempts, &http.Client{Transport: authorizer{s.endpoint, s.token}, CheckRedirect: checkRedirect}}
}

// authorizer adds the token to each request for the hub itself. net/http would also pass it on to
// a subdomain or another port, and the hub redirects to storage on both kinds of address.
type authorizer struct {
	hub   *url.URL
	token string
}

func (a authorizer) RoundTrip(r *http.Request) (*http.Response, error) {
	if a.token != "" && r.URL.Scheme == a.hub.Scheme && strings.EqualFold(r.URL.Host, a.hub.Host) {
		r = r.Clone(r.Context())
		r.Header.Set("Authorization", "Bearer "+a.token)
	}
	return http.DefaultTransport.RoundTrip(r)
}

func checkRedirect(next *http.Request, before []*http.Request) error {
	switch {
	case next.Method == http.MethodHead && next.Response.Header.Get(linkedEtag) != "":
		return http.ErrUseLastResponse // it describes the file, and the storage would describe its own object
	case len(before) >= mostRedirects:
		return errors.New("too many redirects")
	default:
		return nil
	}
}

// transient is a failure that another attempt may get past.
type transient struct{ error }

func (t transient) Unwrap() error { return t.error }

// retry repeats attempt while it fails in a transient way. One that made progress starts the count anew.
func (c client) retry(ctx context.Context, attempt func() (progressed bool, err error)) error {
	for failures := 1; ; failures++ {
		progressed, err := attempt()
		if progressed {
			failures = 1
		}
		if !errors.As(err, new(transient)) || failures >= c.attempts {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(firstPause << (failures - 1)):
		}
	}
}

// request asks for a path of the hub, from an offset on, and has read take in a good answer.
func (c client) request(ctx context.Context, method, path string, offset int64, read func(*http.Response) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	silence := time.AfterFunc(c.patience, func() { cancel(fmt.Errorf("the server sent nothing for %v", c.patience)) })
	defer silence.Stop()

	r, err := http.NewRequestWithContext(ctx, method, c.endpoint.String()+path, nil)
	if err != nil {
		return err
	}
	r.Header.Set("User-Agent", "fusegrad")
	r.Header.Set("Accept-Encoding", "identity") // sizes and offsets are those of the file
	if offset > 0 {
		r.Header.Set("Range", fmt.Sprintf("bytes=%d-", offset))
	}
	response, err := c.http.Do(r)
	if err != nil {
		return transient{fmt.Errorf("the hub cannot be reached: %w", err)}
	}
	defer func() { _ = response.Body.Close() }()
	if response.StatusCode >= http.StatusBadRequest {
		return c.refusal(response)
	}
	response.Body = watchedBody{response.Body, func() { silence.Reset(c.patience) }}
	return read(response)
}

// watchedBody reports each arrival of data, and marks its failures as transient.
type watchedBody struct {
	io.ReadCloser
	arrived func()
}

func (b watchedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.arrived()
	if err != nil && err != io.EOF {
		err = transient{fmt.Errorf("the download was cut off: %w", err)}
	}
	return n, err
}

var errBadRange = errors.New("the server has fewer bytes than were downloaded before")

// refusal turns an answer into a message that says what to do.
func (c client) refusal(r *http.Response) error {
	code, status := r.Header.Get("X-Error-Code"), r.Status
	if message := r.Header.Get("X-Error-Message"); message != "" {
		status = fmt.Sprintf("%s, %q", status, message)
	}
	access := "set HF_TOKEN to a token of an account that may read it, or run `hf auth login`"
	if c.token != "" {
		access = "check that your token, from HF_TOKEN or `hf auth login`, is valid and may read it"
	}
	switch {
	case code == "GatedRepo":
		return fmt.Errorf("the model is gated; accept its terms at %s/%s, and %s", c.endpoint.Redacted(), c.name, access)
	case code == "RevisionNotFound":
		return missing(fmt.Sprintf("the model has no such revision; see %s/%s for its branches, tags and commits", c.endpoint.Redacted(), c.name))
	case code == "EntryNotFound" || r.StatusCode == http.StatusNotFound && !strings.Contains(r.Request.URL.Path, "/api/models/"):
		return missing("the hub does not have this file")
	case r.StatusCode == http.StatusUnauthorized || r.StatusCode == http.StatusNotFound: // the hub hides private models as missing ones
		return missing(fmt.Sprintf("there is no such folder, and %s has no such model (%s); check the name and, if it is private, %s", c.endpoint.Host, status, access))
	case r.StatusCode == http.StatusForbidden:
		return fmt.Errorf("%s refuses it (%s); check the name and, if it is private or gated, %s", r.Request.URL.Host, status, access)
	case r.StatusCode == http.StatusRequestedRangeNotSatisfiable:
		return errBadRange
	case r.StatusCode == http.StatusTooManyRequests || r.StatusCode >= http.StatusInternalServerError:
		return transient{fmt.Errorf("%s answers %s; try again later", r.Request.URL.Host, status)}
	default:
		return fmt.Errorf("%s answers %s", r.Request.URL.Host, status)
	}
}

// list returns the commit that a revision stands for, and its files.
func (c client) list(ctx context.Context, revision string) (commit string, files listing, err error) {
	var info struct {
		Commit   string `json:"sha"`
		Siblings []struct {
			Name string `json:"rfilename"`
		} `json:"siblings"`
	}
	path := "/api/models/" + c.name + "/revision/" + url.PathEscape(revision)
	err = c.retry(ctx, func() (bool, error) {
		return false, c.request(ctx, http.MethodGet, path, 0, func(r *http.Response) error {
			if err := decodeJSON(r.Body, maxListingBytes, &info); err != nil {
				return fmt.Errorf("%s gives no list of the model's files; check HF_ENDPOINT and any proxy: %w", c.endpoint.Host, err)
			}
			return nil
		})
	})
	if err != nil {
		return "", nil, err
	}
	if !commitPattern.MatchString(info.Commit) {
		return "", nil, fmt.Errorf("%s gives %q as the commit; want 40 hexadecimal digits", c.endpoint.Host, info.Commit)
	}
	for _, sibling := range info.Siblings {
		files = append(files, sibling.Name)
	}
	return info.Commit, files, nil
}

// remoteFile is a file of one commit.
type remoteFile struct {
	name string
	path string // on the hub
	etag string // the hash of its contents, and its name in the cache
	size int64  // or -1, if the hub does not say
}

var etagPattern = regexp.MustCompile(`^\w[\w-]{0,127}$`)

func (c client) describe(ctx context.Context, commit, name string) (remoteFile, error) {
	f := remoteFile{name: name, path: "/" + c.name + "/resolve/" + commit + (&url.URL{Path: "/" + name}).EscapedPath(), size: -1}
	err := c.retry(ctx, func() (bool, error) {
		return false, c.request(ctx, http.MethodHead, f.path, 0, func(r *http.Response) error {
			f.etag = strings.Trim(strings.TrimPrefix(cmp.Or(r.Header.Get(linkedEtag), r.Header.Get("Etag")), "W/"), `"`)
			if size, err := strconv.ParseUint(r.Header.Get("X-Linked-Size"), 10, 63); err == nil {
				f.size = int64(size)
			} else if r.StatusCode == http.StatusOK {
				f.size = r.ContentLength
			}
			return nil
		})
	})
	if err == nil && !etagPattern.MatchString(f.etag) {
		err = fmt.Errorf("%s gives %q as its ETag; want a hash", c.endpoint.Host, f.etag)
	}
	return f, err
}

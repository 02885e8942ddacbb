// Package registry is a read-only OCI registry with token authentication, served from memory on
// loopback. Unlike a real one it takes ten thousand images in a second, and counts every request.
package registry

import (
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

const maxPage = 1000

// Options are all optional.
type Options struct {
	// Delay is added to every request.
	Delay time.Duration
	// Allow decides who reads what. By default every login reads everything.
	Allow func(user, repository string) bool
	// Observe is told each decision before the client is.
	Observe func(Event)
	// Intercept may answer a request in the registry's place, and returns whether it did.
	Intercept func(http.ResponseWriter, *http.Request) bool
}

// Event is the registry's answer to a user about a tag or a tag list.
type Event struct {
	User, Repository string
	Refused          bool
	// Image is set when a tag was resolved.
	Image *Image
	// Tags is set when a page of tags was served.
	Tags []string
}

// Traffic counts requests.
type Traffic struct {
	Requests int64
	// Pulls are the manifest GETs that were served, which hosted registries meter.
	Pulls int64
	// Blobs are the configs that were served.
	Blobs int64
}

// Since returns the traffic after an earlier count.
func (t Traffic) Since(earlier Traffic) Traffic {
	return Traffic{t.Requests - earlier.Requests, t.Pulls - earlier.Pulls, t.Blobs - earlier.Blobs}
}

// Registry is a running registry.
type Registry struct {
	Host string

	options                Options
	server                 *http.Server
	requests, pulls, blobs atomic.Int64

	mu           sync.Mutex
	repositories map[string]*repository
	sessions     map[string]session
}

type repository struct {
	tags    map[string]*Image
	objects map[string]object
	// sorted is made on demand, and never changed in place.
	sorted []string
}

// Start serves an empty registry on a free port.
func Start(options Options) (*Registry, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	r := &Registry{
		Host:         listener.Addr().String(),
		options:      options,
		repositories: map[string]*repository{},
		sessions:     map[string]session{},
	}
	r.server = &http.Server{Handler: http.HandlerFunc(r.serve), ReadHeaderTimeout: time.Minute}
	go r.server.Serve(listener)
	return r, nil
}

// Stop closes the listener and every connection.
func (r *Registry) Stop() { _ = r.server.Close() }

// Traffic returns the counts so far.
func (r *Registry) Traffic() Traffic {
	return Traffic{r.requests.Load(), r.pulls.Load(), r.blobs.Load()}
}

// Reference returns the name of an image on the registry at host.
func (i *Image) Reference(host string) string { return host + "/" + i.Repository + ":" + i.Tag }

// Push stores an image under its tag and any further ones, and returns it.
func (r *Registry) Push(image *Image, moreTags ...string) *Image {
	r.mu.Lock()
	defer r.mu.Unlock()
	stored := r.repositories[image.Repository]
	if stored == nil {
		stored = &repository{tags: map[string]*Image{}, objects: map[string]object{}}
		r.repositories[image.Repository] = stored
	}
	maps.Copy(stored.objects, image.objects)
	stored.tags[image.Tag] = image
	for _, tag := range moreTags {
		stored.tags[tag] = image
	}
	stored.sorted = nil
	return image
}

func (r *Registry) serve(w http.ResponseWriter, request *http.Request) {
	r.requests.Add(1)
	time.Sleep(r.options.Delay)
	if r.options.Intercept != nil && r.options.Intercept(w, request) {
		return
	}
	if request.URL.Path == "/token" {
		r.issueToken(w, request)
		return
	}

	name, kind, reference := route(request.URL.Path)
	user, known := r.authenticate(w, request, name)
	if !known || name == "" {
		return
	}
	event := Event{User: user, Repository: name}
	if user == "" || r.options.Allow != nil && !r.options.Allow(user, name) {
		event.Refused = true
		r.observe(event)
		fail(w, http.StatusForbidden, "DENIED")
	} else if kind == "tags" {
		r.serveTags(w, request, event)
	} else if kind == "referrers" {
		r.serveObject(w, request, event, referrersKey(reference))
	} else {
		r.serveObject(w, request, event, reference)
	}
}

// route splits /v2/NAME/KIND/REFERENCE. All three are empty for the version check.
func route(path string) (name, kind, reference string) {
	parts := strings.Split(strings.TrimPrefix(path, "/v2/"), "/")
	last := len(parts) - 1
	if last < 2 {
		return "", "", ""
	}
	return strings.Join(parts[:last-1], "/"), parts[last-1], parts[last]
}

func (r *Registry) serveObject(w http.ResponseWriter, request *http.Request, event Event, reference string) {
	var found object
	r.mu.Lock()
	if stored := r.repositories[event.Repository]; stored != nil {
		if event.Image = stored.tags[reference]; event.Image != nil {
			reference = event.Image.Digest
		}
		found = stored.objects[reference]
	}
	r.mu.Unlock()
	if found.body == nil {
		fail(w, http.StatusNotFound, "MANIFEST_UNKNOWN")
		return
	}
	if event.Image != nil {
		r.observe(event)
	}
	if request.Method == http.MethodGet && found.mediaType == configType {
		r.blobs.Add(1)
	} else if request.Method == http.MethodGet {
		r.pulls.Add(1)
	}
	w.Header().Set("Content-Type", found.mediaType)
	w.Header().Set("Content-Length", strconv.Itoa(len(found.body)))
	w.Header().Set("Docker-Content-Digest", reference)
	_, _ = w.Write(found.body) // net/http drops the body of a HEAD.
}

func (r *Registry) serveTags(w http.ResponseWriter, request *http.Request, event Event) {
	var tags []string
	r.mu.Lock()
	if stored := r.repositories[event.Repository]; stored != nil {
		if stored.sorted == nil {
			stored.sorted = slices.Sorted(maps.Keys(stored.tags))
		}
		tags = stored.sorted
	}
	r.mu.Unlock()
	if tags == nil {
		fail(w, http.StatusNotFound, "NAME_UNKNOWN")
		return
	}

	query := request.URL.Query()
	size, err := strconv.Atoi(query.Get("n"))
	if err != nil || size < 1 || size > maxPage {
		size = maxPage
	}
	start, exact := slices.BinarySearch(tags, query.Get("last"))
	if exact {
		start++
	}
	end := min(start+size, len(tags))
	if end < len(tags) {
		w.Header().Set("Link", fmt.Sprintf(`<%s?n=%d&last=%s>; rel="next"`, request.URL.Path, size, tags[end-1]))
	}
	event.Tags = tags[start:end]
	r.observe(event)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(fields{"name": event.Repository, "tags": event.Tags})
}

func (r *Registry) observe(event Event) {
	if r.options.Observe != nil {
		r.options.Observe(event)
	}
}

func fail(w http.ResponseWriter, status int, code string) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	fmt.Fprintf(w, `{"errors":[{"code":%q,"message":%q}]}`, code, http.StatusText(status))
}

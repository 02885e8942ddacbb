package rig

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
)

// Login is "user:password".
type Login string

// Registry is a scripted registry on loopback, without TLS. Set its fields before the first request.
type Registry struct {
	Host string

	// Login, if set, is the only one accepted.
	Login Login
	// Tokens, if set, is the server whose /token the registry sends clients to. Otherwise it asks for Basic.
	Tokens *Registry
	// Intercept, if set, sees each request first. A status other than 0 is the whole answer.
	Intercept func(*http.Request) int

	mu      sync.Mutex
	content map[string]Content
	logins  map[string][]Login
}

// NewRegistry serves until the test ends.
func NewRegistry(t testing.TB) *Registry {
	r := &Registry{content: map[string]Content{}, logins: map[string][]Login{}}
	server := httptest.NewServer(r)
	t.Cleanup(server.Close)
	r.Host = server.Listener.Addr().String()
	return r
}

// Push stores content and its children as "repository:tag", and returns the image's full name.
func (r *Registry) Push(name string, content Content) string {
	repository, tag, _ := strings.Cut(name, ":")
	r.mu.Lock()
	defer r.mu.Unlock()
	r.content[repository+"@"+tag] = content
	r.store(repository, content)
	return r.Host + "/" + name
}

// Remove deletes the tag in "repository:tag", and the manifest that it names.
func (r *Registry) Remove(name string) {
	repository, tag, _ := strings.Cut(name, ":")
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.content, repository+"@"+r.content[repository+"@"+tag].Digest())
	delete(r.content, repository+"@"+tag)
}

func (r *Registry) store(repository string, content Content) {
	r.content[repository+"@"+content.Digest()] = content
	for _, child := range content.Children {
		r.store(repository, child)
	}
}

// Logins lists, each once and in order, those sent by the client whose User-Agent starts with agent.
func (r *Registry) Logins(agent string) []Login {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.logins[agent])
}

func (r *Registry) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	login := r.noteLogin(request)
	if r.Intercept != nil {
		if status := r.Intercept(request); status != 0 {
			refuse(w, status)
			return
		}
	}
	switch {
	case request.URL.Path == "/token":
		r.serveToken(w, login)
	case r.Tokens != nil && !r.acceptsToken(request):
		w.Header().Set("WWW-Authenticate", fmt.Sprintf(`Bearer realm="http://%s/token",service="test"`, r.Tokens.Host))
		refuse(w, http.StatusUnauthorized)
	case r.Tokens == nil && r.Login != "" && login != r.Login:
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		refuse(w, http.StatusUnauthorized)
	default:
		r.serveContent(w, request)
	}
}

func (r *Registry) noteLogin(request *http.Request) Login {
	user, password, ok := request.BasicAuth()
	if !ok {
		user, password = request.PostFormValue("username"), request.PostFormValue("password")
	}
	if user == "" && password == "" {
		return ""
	}
	login := Login(user + ":" + password)
	agent, _, _ := strings.Cut(request.UserAgent(), "/")
	r.mu.Lock()
	defer r.mu.Unlock()
	if !slices.Contains(r.logins[agent], login) {
		r.logins[agent] = append(r.logins[agent], login)
	}
	return login
}

// A token is the login that it was given to, and the registry judges it.
func (r *Registry) serveToken(w http.ResponseWriter, login Login) {
	if r.Login != "" && login != "" && login != r.Login {
		refuse(w, http.StatusUnauthorized)
		return
	}
	token := fmt.Sprintf("t%x", login)
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(map[string]string{"token": token, "access_token": token})
}

func (r *Registry) acceptsToken(request *http.Request) bool {
	token, ok := strings.CutPrefix(request.Header.Get("Authorization"), "Bearer ")
	return ok && (r.Login == "" || token == fmt.Sprintf("t%x", r.Login))
}

func (r *Registry) serveContent(w http.ResponseWriter, request *http.Request) {
	path := strings.TrimPrefix(request.URL.Path, "/v2/")
	if path == "" {
		return
	}
	key := strings.NewReplacer("/manifests/", "@", "/blobs/", "@").Replace(path)
	r.mu.Lock()
	content, ok := r.content[key]
	r.mu.Unlock()
	if !ok {
		refuse(w, http.StatusNotFound)
		return
	}
	w.Header().Set("Content-Type", content.MediaType)
	w.Header().Set("Content-Length", strconv.Itoa(len(content.Data)))
	w.Header().Set("Docker-Content-Digest", content.Digest())
	_, _ = w.Write(content.Data)
}

func refuse(w http.ResponseWriter, status int) {
	codes := map[int]string{401: "UNAUTHORIZED", 403: "DENIED", 404: "MANIFEST_UNKNOWN"}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	if code, ok := codes[status]; ok {
		fmt.Fprintf(w, `{"errors":[{"code":%q,"message":%q}]}`, code, http.StatusText(status))
	}
}

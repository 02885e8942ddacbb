package registry

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
)

// Real tokens are JWTs of about this size, and a client pays for them in memory.
const tokenSize = 800

type session struct{ user, repository string }

func password(user string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(user)))[:32]
}

// DockerConfig returns a config.json that logs in to the registry at host as user.
func DockerConfig(host, user string) []byte {
	auth := base64.StdEncoding.EncodeToString([]byte(user + ":" + password(user)))
	return fmt.Appendf(nil, `{"auths":{%q:{"username":%q,"password":%q,"auth":%q}}}`, host, user, password(user), auth)
}

// issueToken gives anyone a token, as Docker Hub does. Access is decided when it is used.
func (r *Registry) issueToken(w http.ResponseWriter, request *http.Request) {
	user, given, hasLogin := request.BasicAuth()
	if request.Method == http.MethodPost {
		user, given, hasLogin = request.PostFormValue("username"), request.PostFormValue("password"), true
	}
	if hasLogin && given != password(user) {
		fail(w, http.StatusUnauthorized, "UNAUTHORIZED")
		return
	}
	scope := request.FormValue("scope")
	repository := strings.TrimSuffix(strings.TrimPrefix(scope, "repository:"), ":pull")
	raw := make([]byte, base64.RawURLEncoding.DecodedLen(tokenSize))
	_, _ = rand.Read(raw) // Never fails.
	token := base64.RawURLEncoding.EncodeToString(raw)

	r.mu.Lock()
	r.sessions[token] = session{user, repository}
	r.mu.Unlock()
	w.Header().Set("Content-Type", "application/json")
	fmt.Fprintf(w, `{"token":%q,"access_token":%[1]q,"expires_in":300}`, token)
}

// authenticate returns the user behind a token for this repository, or sends a challenge.
func (r *Registry) authenticate(w http.ResponseWriter, request *http.Request, repository string) (string, bool) {
	r.mu.Lock()
	session, known := r.sessions[strings.TrimPrefix(request.Header.Get("Authorization"), "Bearer ")]
	r.mu.Unlock()
	if known && (repository == "" || session.repository == repository) {
		return session.user, true
	}
	challenge := fmt.Sprintf(`Bearer realm="http://%s/token",service="registry"`, r.Host)
	if repository != "" {
		challenge += fmt.Sprintf(`,scope="repository:%s:pull"`, repository)
	}
	w.Header().Set("WWW-Authenticate", challenge)
	fail(w, http.StatusUnauthorized, "UNAUTHORIZED")
	return "", false
}

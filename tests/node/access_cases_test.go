package node

import (
	"net/http"
	"strings"

	"imgmeta.example/nodetests/rig"
)

const (
	right rig.Login = "team:right"
	wrong rig.Login = "team:wrong"
	other rig.Login = "other:wrong"
)

const mirrorUnread = "MIRROR_UNREAD"

// private makes host demand the right login, through its own token service.
func private(host *rig.Registry) *rig.Registry {
	host.Login, host.Tokens = right, host
	return host
}

// mirrored gives the origin and a mirror different images under one tag.
func mirrored(s *scene, lines ...string) *rig.Registry {
	mirror := s.host("mirror")
	s.push(plain("origin"))
	s.pushTo(mirror, plain("mirror"))
	s.mirrors(section(mirror, lines...))
	return mirror
}

func refuseTokenMethod(method string, status int) func(*http.Request) int {
	return func(request *http.Request) int {
		if request.URL.Path == "/token" && request.Method == method {
			return status
		}
		return 0
	}
}

func demandHeader(request *http.Request) int {
	if request.Header.Get("X-Team") != "blue" {
		return http.StatusForbidden
	}
	return 0
}

var loginCases = []testCase{
	{name: "a mirror gets the login for the image's registry", build: func(s *scene) {
		private(mirrored(s))
		s.secret(s.origin.Host, right)
	}},
	{name: "a mirror of Docker Hub gets the Hub login", build: func(s *scene) {
		mirror := private(s.host("mirror"))
		s.pushTo(mirror, plain("mirror"))
		s.hostsFile("docker.io", server(private(s.origin)), section(mirror))
		s.secret("https://index.docker.io/v1/", right)
		s.set("image", repository)
	}},
	{name: "a secret for the mirror's host is not used", caveat: mirrorUnread, build: func(s *scene) {
		s.secret(private(mirrored(s)).Host, right)
	}},
	{name: "a token service that refuses GET", build: func(s *scene) {
		private(s.origin).Intercept = refuseTokenMethod(http.MethodGet, http.StatusMethodNotAllowed)
		s.push(plain("origin"))
		s.secret(s.origin.Host, right)
	}},
	{name: "a token service that refuses POST", build: func(s *scene) {
		private(s.origin).Intercept = refuseTokenMethod(http.MethodPost, http.StatusNotFound)
		s.push(plain("origin"))
		s.secret(s.origin.Host, right)
	}},
	{name: "equal keys keep the order of the secrets", build: func(s *scene) {
		s.pushTo(private(s.origin), plain("origin"))
		for _, login := range []rig.Login{wrong, right, other} {
			s.secret(s.origin.Host, login)
		}
	}},
	{name: "a longer key is tried first", build: func(s *scene) {
		s.pushTo(private(s.origin), plain("origin"))
		s.secret(s.origin.Host, right)
		s.secret(s.origin.Host+"/team", wrong)
		s.secret(s.origin.Host+"/elsewhere", other)
	}},
	{name: "no anonymous try follows a refused login", refusal: "CREDENTIALS_REJECTED: ", build: func(s *scene) {
		s.origin.Tokens = private(s.host("tokens"))
		s.push(plain("public"))
		s.secret(s.origin.Host, wrong)
	}},
	{name: "a Basic registry", build: func(s *scene) {
		s.origin.Login = right
		s.push(plain("origin"))
		s.secret(s.origin.Host, right)
	}},
	{name: "a registry that asks for no login gets none", build: func(s *scene) {
		s.push(plain("origin"))
		s.secret(s.origin.Host, right)
	}},
	{name: "a private image and no secret", refusal: "CREDENTIALS_REJECTED: ", build: func(s *scene) {
		s.pushTo(private(s.origin), plain("origin"))
	}},
}

// heldByBoth puts one private image at the origin and at a mirror with this setting.
func heldByBoth(s *scene, setting string) rig.Content {
	image, mirror := plain("both"), private(s.host("mirror"))
	s.pushTo(private(s.origin), image)
	s.pushTo(mirror, image)
	s.mirrors(section(mirror, setting))
	return image
}

var mirrorCases = []testCase{
	{name: "a mirror that only pulls serves what the origin resolved", build: func(s *scene) {
		image, mirror := plain("both"), s.host("mirror")
		s.push(image)
		s.pushTo(mirror, image)
		s.mirrors(section(mirror, `capabilities = ["pull"]`))
		s.origin.Intercept = func(request *http.Request) int {
			if request.Method != http.MethodHead {
				return http.StatusNotFound
			}
			return 0
		}
	}},
	{name: "a mirror that only pulls is not asked for a tag", build: func(s *scene) {
		mirrored(s, `capabilities = ["pull"]`)
	}},
	{name: "a mirror that only resolves is not asked for a tag", build: func(s *scene) {
		mirrored(s, `capabilities = ["resolve"]`)
	}},
	{name: "a mirror that only resolves is still asked for content", build: func(s *scene) {
		heldByBoth(s, `capabilities = ["resolve"]`)
		s.secret(s.origin.Host, right)
	}},
	{name: "a mirror that only resolves is still asked for a pinned image", build: func(s *scene) {
		s.pin(heldByBoth(s, `capabilities = ["resolve"]`).Digest())
		s.secret(s.origin.Host, right)
	}},
	{name: "a login that cannot resolve never reaches a mirror that only pulls", build: func(s *scene) {
		heldByBoth(s, `capabilities = ["pull"]`)
		s.secret(s.origin.Host, wrong)
		s.secret(s.origin.Host, right)
	}},
	{name: "a mirror gets its header", build: func(s *scene) {
		mirrored(s, `header = { X-Team = "blue" }`).Intercept = demandHeader
	}},
	{name: "a mirror's token service gets its header", build: func(s *scene) {
		mirrored(s, `header = { X-Team = "blue" }`).Tokens = s.host("tokens")
		s.host("tokens").Intercept = demandHeader
	}},
	{name: "a mirror that fails only for the daemon", caveat: mirrorUnread, unknowable: true, build: func(s *scene) {
		mirrored(s).Intercept = func(request *http.Request) int {
			if strings.HasPrefix(request.UserAgent(), "imgmeta") {
				return http.StatusForbidden
			}
			return 0
		}
	}},
	{name: "a mirror that refuses the pod's login refuses the node too", build: func(s *scene) {
		private(mirrored(s))
		s.secret(s.origin.Host, wrong)
	}},
	{name: "mirrors are tried in order", build: func(s *scene) {
		s.push(plain("origin"))
		s.pushTo(s.host("second"), plain("second"))
		s.pushTo(s.host("third"), plain("third"))
		s.mirrors(section(s.host("empty")), section(s.host("second")), section(s.host("third")))
	}},
	{name: "a blob that the mirror lacks comes from the origin", build: func(s *scene) {
		image, mirror := plain("both"), s.host("mirror")
		s.push(image)
		s.pushTo(mirror, image)
		s.mirrors(section(mirror))
		mirror.Intercept = func(request *http.Request) int {
			if strings.Contains(request.URL.Path, "/blobs/") {
				return http.StatusNotFound
			}
			return 0
		}
	}},
	{name: "an edited hosts file takes effect", build: func(s *scene) {
		mirrored(s)
		next := s.host("next")
		s.pushTo(next, plain("next"))
		s.earlier, s.awaitsReload = s.pod, true
		s.change = func() { s.mirrors(section(next)) }
	}},
}

// Package signatures tests `imgmeta verify`, `sbom` and `provenance` and the trust policy against CNCF
// distribution, with real cosign as the oracle. Run the tests with scripts/test-signatures.
package signatures

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os/exec"
	"strings"
	"sync/atomic"
	"testing"

	"imgmeta.example/rig"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/sigstore"
)

type Map = rig.Map

const (
	notVerified, couldNotTell, notFound = 6, 5, 3

	identity, issuer = "release@example.com", "https://issuer.example.com"
)

func TestMain(m *testing.M) {
	defer rig.StopSharedCluster()
	m.Run()
}

// site is a private registry behind a proxy that counts its requests and can fail them, and a Sigstore.
type site struct {
	*rig.Registry
	t        *testing.T
	dir      string
	host     string
	sigstore *sigstore.Instance
	// root is the path of the Sigstore's trusted root.
	root     string
	requests atomic.Int64
	// failing fails each request whose path holds this text, and missing answers it with 404.
	failing, missing atomic.Pointer[string]
	// hasAPI makes the proxy serve each fallback tag as the referrers API, and hide the tag itself.
	hasAPI atomic.Bool
	// emptiesSig answers each .sig tag with 200 and no body, as a broken proxy might.
	emptiesSig atomic.Bool
}

func newSite(t *testing.T) *site { return siteOf(t, rig.StartRegistry(t)) }

func siteOf(t *testing.T, registry *rig.Registry) *site {
	s := &site{Registry: registry, t: t, dir: t.TempDir(), sigstore: sigstore.New()}
	proxy := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "https", Host: s.Host})
	proxy.Transport = s.CA.Client().Transport
	proxy.ErrorHandler = func(w http.ResponseWriter, _ *http.Request, _ error) { w.WriteHeader(http.StatusBadGateway) }
	front := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		s.requests.Add(1)
		path := request.URL.Path
		name, subject, isAPI := strings.Cut(path, "/referrers/sha256:")
		_, tag, isTag := strings.Cut(path, "/manifests/sha256-")
		switch failing, missing := s.failing.Load(), s.missing.Load(); {
		case request.URL.Host != "":
			t.Errorf("a program tried to reach %s", request.URL.Host)
			w.WriteHeader(http.StatusForbidden)
			return
		case failing != nil && strings.Contains(path, *failing):
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		case missing != nil && strings.Contains(path, *missing):
			w.WriteHeader(http.StatusNotFound)
			return
		case s.emptiesSig.Load() && strings.HasSuffix(path, ".sig"):
			return
		case s.hasAPI.Load() && isAPI:
			request.URL.Path = name + "/manifests/sha256-" + subject
			request.Header.Set("Accept", "application/vnd.oci.image.index.v1+json")
		case s.hasAPI.Load() && isTag && !strings.Contains(tag, "."):
			request.URL.Path += "-hidden"
		}
		request.Header.Set("X-Forwarded-Proto", "http")
		proxy.ServeHTTP(w, request)
	}))
	t.Cleanup(front.Close)
	s.host = front.Listener.Addr().String()
	s.root = s.file("root.json", s.sigstore.TrustedRoot())
	s.file("config.json", strings.ReplaceAll(s.DockerConfig(), s.Host, s.host))
	return s
}

func (s *site) file(name, content string) string { return rig.Write(s.dir, name, content) }

// push makes an image for amd64 and arm64 that no other shares a digest with.
func (s *site) push(name string) rig.Image {
	config := Map{"Entrypoint": []string{rig.Unique("/app")}}
	image := s.Push(name, map[string]Map{"amd64": config, "arm64": config})
	image.Reference = s.host + "/" + name
	return image
}

// keyFlags name the signer's key.
func (s *site) keyFlags(signer sigstore.Signer) []string {
	return []string{"--key=" + s.file(rig.Unique("key"), signer.PublicKey()), "--trusted-root=" + s.root}
}

func (s *site) identityFlags() []string {
	return []string{"--certificate-identity=" + identity, "--certificate-oidc-issuer=" + issuer, "--trusted-root=" + s.root}
}

// result is how a program ended.
type result struct {
	code           int
	stdout, stderr string
}

func (s *site) run(env []string, program string, args ...string) result {
	var stdout, stderr strings.Builder
	command := exec.Command(program, args...)
	command.Stdout, command.Stderr, command.Dir = &stdout, &stderr, s.dir
	// Whatever is not for loopback goes to the proxy, which refuses it and fails the test.
	command.Env = append(env, "DOCKER_CONFIG="+s.dir, "HOME="+s.dir, "HTTPS_PROXY=http://"+s.host, "HTTP_PROXY=http://"+s.host, "NO_PROXY=127.0.0.1,localhost")
	var exit *exec.ExitError
	if err := command.Run(); err != nil && !errors.As(err, &exit) {
		s.t.Error(err)
	}
	return result{command.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func (s *site) imgmeta(command string, image rig.Image, flags ...string) result {
	return s.run(nil, rig.Daemon(s.t), append([]string{command, image.Reference, "--plain-http=" + s.host}, flags...)...)
}

func (s *site) cosign(env []string, args ...string) result {
	return s.run(append(env, "COSIGN_PASSWORD="), rig.Program(s.t, "cosign"), args...)
}

// cosignSigns runs `cosign sign` or `attest` with the key cosign.key, which it makes if it must.
func (s *site) cosignSigns(env []string, command string, image rig.Image, flags ...string) {
	s.t.Helper()
	if s.run(nil, "test", "-e", "cosign.key").code != 0 {
		s.cosign(nil, "generate-key-pair").exits(s.t, 0)
	}
	offline := []string{command, "--yes", "--key=cosign.key", "--use-signing-config=false", "--tlog-upload=false", "--trusted-root=" + s.root}
	if strings.Contains(fmt.Sprint(flags), "--new-bundle-format=false") {
		offline = offline[:len(offline)-1]
	}
	s.cosign(env, append(append(offline, flags...), image.Repository()+"@"+image.Digest)...).exits(s.t, 0)
}

// serve starts a daemon that reads the registry with the site's login.
func (s *site) serve(flags ...string) *daemon.Daemon {
	s.t.Helper()
	flags = append(flags, "--plain-http="+s.host)
	if !strings.Contains(fmt.Sprint(flags), "--kubeconfig") {
		flags = append(flags, "--no-cluster")
	}
	d, err := daemon.Start(context.Background(), rig.Daemon(s.t), s.t.TempDir(), nil, flags...)
	if err != nil {
		s.t.Fatal(err)
	}
	s.t.Cleanup(d.Stop)
	return d
}

// ask runs a command through the daemon, with the site's login.
func (s *site) ask(d *daemon.Daemon, command string, image rig.Image, flags ...string) result {
	return s.imgmeta(command, image, append(flags, "--addr="+d.Address, "--docker-config=config.json")...)
}

// check says how the result differs from this exit code, with each of these texts in its output.
func (r result) check(code int, texts ...string) error {
	output := r.stdout + r.stderr
	if r.code != code {
		return fmt.Errorf("exit code %d, not %d: %.2000s", r.code, code, output)
	}
	for _, text := range texts {
		if !strings.Contains(output, text) {
			return fmt.Errorf("no %q in: %.2000s", text, output)
		}
	}
	return nil
}

func (r result) exits(t *testing.T, code int, texts ...string) {
	t.Helper()
	if err := r.check(code, texts...); err != nil {
		t.Error(err)
	}
}

func equal[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("got %.500v, want %.500v", got, want)
	}
}

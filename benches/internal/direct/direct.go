// Package direct is peer (a): it reads image configs in the caller's own process with
// go-containerregistry, as secret-injecting webhooks do.
//
// Those webhooks call k8schain.New, which is this keychain followed by Docker's and three clouds'.
// The later ones cannot be switched off and may contact metadata addresses, so they are left out.
// They are not consulted when a pull secret matches, so the work measured is the same.
package direct

import (
	"context"
	"fmt"
	"net/http"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	kubeauth "github.com/google/go-containerregistry/pkg/authn/kubernetes"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes"

	"imgmeta.example/benches/internal/cluster"
)

// Reader reads from one registry, over connections that it keeps open.
type Reader struct {
	transport http.RoundTripper
	// entrypoints is keyed by image alone, as in the webhooks: any tenant gets what another fetched.
	entrypoints sync.Map
}

// NewReader returns a reader for the plain-HTTP registry at host.
func NewReader(host string) *Reader {
	return &Reader{transport: onlyHost{host, &http.Transport{MaxIdleConnsPerHost: 128}}}
}

// PodKeychain reads a tenant's pull secret and ServiceAccount from the API server.
func PodKeychain(ctx context.Context, client kubernetes.Interface, namespace string) (authn.Keychain, error) {
	return kubeauth.New(ctx, client, kubeauth.Options{
		Namespace:        namespace,
		ImagePullSecrets: []string{cluster.PullSecret},
	})
}

// InlineKeychain needs no API server.
func InlineKeychain(ctx context.Context, dockerConfig []byte) (authn.Keychain, error) {
	return kubeauth.NewFromPullSecrets(ctx, []corev1.Secret{{
		Type: corev1.SecretTypeDockerConfigJson,
		Data: map[string][]byte{corev1.DockerConfigJsonKey: dockerConfig},
	}})
}

// Entrypoint asks the registry, and remembers the answer for Remembered.
func (r *Reader) Entrypoint(ctx context.Context, keychain authn.Keychain, image string) ([]string, error) {
	reference, err := name.ParseReference(image)
	if err != nil {
		return nil, err
	}
	found, err := remote.Image(reference, r.options(ctx, keychain)...)
	if err != nil {
		return nil, err
	}
	config, err := found.ConfigFile()
	if err != nil {
		return nil, err
	}
	r.entrypoints.Store(image, config.Config.Entrypoint)
	return config.Config.Entrypoint, nil
}

// Remembered returns an earlier answer from the in-process map, or nil.
func (r *Reader) Remembered(image string) []string {
	stored, _ := r.entrypoints.Load(image)
	entrypoint, _ := stored.([]string)
	return entrypoint
}

// Digest asks the registry what a tag names, by HEAD.
func (r *Reader) Digest(ctx context.Context, keychain authn.Keychain, image string) (string, error) {
	reference, err := name.ParseReference(image)
	if err != nil {
		return "", err
	}
	found, err := remote.Head(reference, r.options(ctx, keychain)...)
	if err != nil {
		return "", err
	}
	return found.Digest.String(), nil
}

// Tags lists a repository.
func (r *Reader) Tags(ctx context.Context, keychain authn.Keychain, repository string) ([]string, error) {
	parsed, err := name.NewRepository(repository)
	if err != nil {
		return nil, err
	}
	return remote.List(parsed, r.options(ctx, keychain)...)
}

func (r *Reader) options(ctx context.Context, keychain authn.Keychain) []remote.Option {
	return []remote.Option{
		remote.WithContext(ctx), remote.WithAuthFromKeychain(keychain), remote.WithTransport(r.transport),
	}
}

// onlyHost keeps the peer on loopback, and spares it the HTTPS attempt that it would make first.
type onlyHost struct {
	host string
	next http.RoundTripper
}

func (o onlyHost) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.URL.Scheme != "http" || request.URL.Host != o.host {
		return nil, fmt.Errorf("only http://%s is reachable", o.host)
	}
	return o.next.RoundTrip(request)
}

package soak

import (
	"crypto/tls"
	"errors"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/pki"
)

// sharedToken opens admission, push events and every metric.
const sharedToken = "0123456789abcdef0123456789abcdef"

// listening is a daemon and its addresses. Tenants call on its Unix socket, as from a sidecar's pod.
// Its ports are those of a service: they have TLS, but for the admin port, and want a token.
type listening struct {
	*daemon.Daemon
	socket string
	// ports are by server: grpc, http and admin.
	ports map[string]string
}

// serviceFlags are the chart's for a webhook that fails closed. Clients need the TLS settings.
func serviceFlags(r *bench.Run) ([]string, *tls.Config) {
	ca := pki.NewCA()
	serving := ca.Issue("imgmeta")
	cert, key, tokens := filepath.Join(r.Dir, "soak.crt"), filepath.Join(r.Dir, "soak.key"), filepath.Join(r.Dir, "tokens")
	write := func(path, content string) error { return os.WriteFile(path, []byte(content), 0o600) }
	bench.Check(errors.Join(write(cert, serving.Cert), write(key, serving.Key), write(tokens, sharedToken)))
	return []string{
		"--listen=127.0.0.1:0", "--http-listen=127.0.0.1:0", "--tls-cert-file=" + cert, "--tls-key-file=" + key,
		"--token-audience=" + cluster.Audience, "--admit=pin,platforms,pullable", "--admit-on-outage=deny", "--workload-metrics", "--serve-images",
		"--admit-token-file=" + tokens, "--push-token-file=" + tokens, "--metrics-token-file=" + tokens,
	}, &tls.Config{RootCAs: ca.Pool(), ServerName: "imgmeta"}
}

// connect opens a new connection to the socket.
func (l *listening) connect(options ...grpc.DialOption) *grpc.ClientConn {
	return bench.Must(grpc.NewClient(l.socket, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...))
}

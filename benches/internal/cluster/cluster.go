// Package cluster runs a real kube-apiserver and etcd on loopback, and fills them with objects.
package cluster

import (
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"imgmeta.example/benches/internal/proc"
)

// Cluster is a control plane with no controllers and no nodes.
type Cluster struct {
	// Client has no rate limit and speaks protobuf.
	Client kubernetes.Interface
	// Kubeconfig is the path of an administrator's kubeconfig.
	Kubeconfig string

	dir             string
	cores           proc.Cores
	port, etcdPort  int
	token           string
	etcd, apiServer *proc.Process
}

// Start runs etcd and kube-apiserver from PATH, with their files under dir.
func Start(ctx context.Context, dir string, cores proc.Cores) (*Cluster, error) {
	dir, err := os.MkdirTemp(dir, "cluster-")
	if err != nil {
		return nil, err
	}
	c := &Cluster{dir: dir, cores: cores, token: rand.Text(), Kubeconfig: filepath.Join(dir, "kubeconfig")}
	if c.port, err = proc.FreePort(); err != nil {
		return nil, err
	}
	if err := c.writeFiles(); err != nil {
		return nil, err
	}
	if err := c.startEtcd(); err != nil {
		return nil, err
	}
	if err := c.startAPIServer(ctx); err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

// Stop ends both servers and removes their data.
func (c *Cluster) Stop() {
	if c.apiServer != nil {
		c.apiServer.Stop()
	}
	c.etcd.Stop()
	_ = os.RemoveAll(c.path("etcd")) // Whatever remains goes with the parent folder.
}

// Pin moves both servers to the given cores.
func (c *Cluster) Pin(cores proc.Cores) error {
	c.cores = cores
	return errors.Join(c.etcd.Pin(cores), c.apiServer.Pin(cores))
}

// Restart kills the API server and, after a pause, starts it again on the same port.
func (c *Cluster) Restart(ctx context.Context, pause time.Duration) error {
	c.apiServer.Stop()
	time.Sleep(pause)
	return c.startAPIServer(ctx)
}

func (c *Cluster) path(name string) string { return filepath.Join(c.dir, name) }

func (c *Cluster) url() string { return fmt.Sprintf("https://127.0.0.1:%d", c.port) }

func (c *Cluster) writeFiles() error {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		return err
	}
	keyPEM := pem.EncodeToMemory(&pem.Block{Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(key)})
	kubeconfig := fmt.Appendf(nil, `apiVersion: v1
kind: Config
current-context: bench
contexts: [{name: bench, context: {cluster: bench, user: bench}}]
clusters: [{name: bench, cluster: {server: %q, certificate-authority: %q}}]
users: [{name: bench, user: {token: %q}}]
`, c.url(), c.path("apiserver.crt"), c.token)
	return errors.Join(
		os.WriteFile(c.path("signing.key"), keyPEM, 0o600),
		os.WriteFile(c.path("tokens.csv"), []byte(c.token+",bench,bench,system:masters\n"), 0o600),
		os.WriteFile(c.Kubeconfig, kubeconfig, 0o600),
	)
}

func (c *Cluster) startEtcd() error {
	peerPort, err := proc.FreePort()
	if err != nil {
		return err
	}
	if c.etcdPort, err = proc.FreePort(); err != nil {
		return err
	}
	clients, peers := fmt.Sprintf("http://127.0.0.1:%d", c.etcdPort), fmt.Sprintf("http://127.0.0.1:%d", peerPort)
	c.etcd, err = proc.Start(c.dir, "etcd", c.cores, "etcd",
		"--data-dir", c.path("etcd"), "--unsafe-no-fsync",
		"--listen-client-urls", clients, "--advertise-client-urls", clients,
		"--listen-peer-urls", peers, "--initial-advertise-peer-urls", peers, "--initial-cluster", "default="+peers,
		"--heartbeat-interval", "50", "--election-timeout", "250")
	return err
}

func (c *Cluster) startAPIServer(ctx context.Context) (err error) {
	// Collecting less often nearly halves the time to create tens of thousands of objects.
	c.apiServer, err = proc.Start(c.dir, "kube-apiserver", c.cores, "env", "GOGC=400", "kube-apiserver",
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", fmt.Sprintf("--secure-port=%d", c.port),
		fmt.Sprintf("--etcd-servers=http://127.0.0.1:%d", c.etcdPort),
		"--cert-dir="+c.dir,
		"--token-auth-file="+c.path("tokens.csv"),
		"--service-account-key-file="+c.path("signing.key"),
		"--service-account-signing-key-file="+c.path("signing.key"),
		"--service-account-issuer=https://issuer.test",
		"--service-cluster-ip-range=10.96.0.0/16",
		"--endpoint-reconciler-type=none")
	if err != nil {
		return err
	}
	return c.apiServer.Await(ctx, 100*time.Millisecond, func() error {
		if c.Client == nil {
			if err := c.connect(); err != nil {
				return err
			}
		}
		return c.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Timeout(5 * time.Second).Do(ctx).Error()
	})
}

func (c *Cluster) connect() error {
	// The server writes its key after its certificate, so the certificate is then complete.
	if _, err := os.Stat(c.path("apiserver.key")); err != nil {
		return err
	}
	client, err := kubernetes.NewForConfig(&rest.Config{
		Host:            c.url(),
		BearerToken:     c.token,
		TLSClientConfig: rest.TLSClientConfig{CAFile: c.path("apiserver.crt")},
		ContentConfig:   rest.ContentConfig{ContentType: runtime.ContentTypeProtobuf},
		QPS:             -1,
	})
	if err == nil {
		c.Client = client
	}
	return err
}

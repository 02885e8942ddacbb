// Package control runs a real kube-apiserver and etcd on loopback.
package control

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"time"

	"imgmeta.example/rig/pki"
	"imgmeta.example/rig/proc"
)

// AdminToken is the bearer token of the administrator.
const AdminToken = "admin-token"

// Plane is a control plane with no controllers and no nodes.
type Plane struct {
	Address string
	CA      *pki.Certificate

	dir             string
	cores           proc.Cores
	flags           []string
	http            *http.Client
	etcd, apiServer *proc.Process
}

// Start runs both servers from PATH, with their files in a new folder under parent, until they are ready.
func Start(ctx context.Context, parent string, cores proc.Cores) (*Plane, error) {
	dir, err := os.MkdirTemp(parent, "cluster-")
	if err != nil {
		return nil, err
	}
	var addresses [3]string
	for i := range addresses {
		if addresses[i], err = proc.FreeAddress(); err != nil {
			return nil, err
		}
	}
	p := &Plane{Address: addresses[0], CA: pki.NewCA(), dir: dir, cores: cores}
	p.http = p.CA.Client()
	clients, peers := "http://"+addresses[1], "http://"+addresses[2]
	if err := p.configure(clients); err != nil {
		return nil, err
	}
	p.etcd, err = proc.Start(proc.Command{Dir: dir, Cores: cores, Argv: []string{"etcd",
		"--data-dir=etcd", "--unsafe-no-fsync", "--heartbeat-interval=50", "--election-timeout=250",
		"--listen-client-urls=" + clients, "--advertise-client-urls=" + clients,
		"--listen-peer-urls=" + peers, "--initial-advertise-peer-urls=" + peers, "--initial-cluster=default=" + peers}})
	if err != nil {
		return nil, err
	}
	if err := p.startAPIServer(ctx); err != nil {
		p.Stop()
		return nil, err
	}
	return p, nil
}

func (p *Plane) configure(etcd string) error {
	_, port, err := net.SplitHostPort(p.Address)
	p.flags = []string{"--etcd-servers=" + etcd,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port=" + port,
		"--endpoint-reconciler-type=none", "--authorization-mode=RBAC", "--enable-priority-and-fairness=false",
		// Should anything ever make it call a Service, that too is on loopback.
		"--service-cluster-ip-range=127.96.0.0/16",
		"--service-account-issuer=https://cluster.test", "--audit-log-path=" + p.AuditLog()}
	serving, signer := p.CA.Issue("kubernetes"), pki.NewCA()
	for flag, content := range map[string]string{
		"audit-policy-file": `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy",
			"rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]}`,
		"tls-cert-file": serving.Cert, "tls-private-key-file": serving.Key,
		"service-account-key-file": signer.Key, "service-account-signing-key-file": signer.Key,
		"token-auth-file": AdminToken + ",admin,admin,system:masters\n",
	} {
		path := filepath.Join(p.dir, flag)
		p.flags = append(p.flags, "--"+flag+"="+path)
		err = errors.Join(err, os.WriteFile(path, []byte(content), 0o600))
	}
	return errors.Join(err, WriteKubeconfig(p.Kubeconfig(), p.Address, p.CA))
}

// WriteKubeconfig writes the administrator's kubeconfig for the server at an address.
func WriteKubeconfig(path, address string, ca *pki.Certificate) error {
	return WriteKubeconfigWith(AdminToken, path, address, ca)
}

// WriteKubeconfigWith is WriteKubeconfig for the holder of a token.
func WriteKubeconfigWith(token, path, address string, ca *pki.Certificate) error {
	type object = map[string]any
	content, err := json.Marshal(object{
		"apiVersion": "v1", "kind": "Config", "current-context": "test",
		"clusters": []object{{"name": "test", "cluster": object{"server": "https://" + address, "certificate-authority-data": []byte(ca.Cert)}}},
		"users":    []object{{"name": "test", "user": object{"token": token}}},
		"contexts": []object{{"name": "test", "context": object{"cluster": "test", "user": "test"}}},
	})
	return errors.Join(err, os.WriteFile(path, content, 0o600))
}

func (p *Plane) startAPIServer(ctx context.Context) (err error) {
	// Collecting less often nearly halves the time to create tens of thousands of objects.
	p.apiServer, err = proc.Start(proc.Command{
		Dir: p.dir, Cores: p.cores, Env: []string{"GOGC=400"}, Argv: append([]string{"kube-apiserver"}, p.flags...),
	})
	if err != nil {
		return err
	}
	return p.apiServer.Await(ctx, 100*time.Millisecond, func() error { return p.Do("GET", "/readyz", nil, nil) })
}

// Kubeconfig is the path of the administrator's kubeconfig.
func (p *Plane) Kubeconfig() string { return filepath.Join(p.dir, "kubeconfig") }

// AuditLog is the path of the log of ServiceAccounts' requests.
func (p *Plane) AuditLog() string { return filepath.Join(p.dir, "audit.log") }

// Stop ends both servers and removes their data. Their logs stay.
func (p *Plane) Stop() {
	if p.apiServer != nil {
		p.apiServer.Kill()
	}
	p.etcd.Kill()
	_ = os.RemoveAll(filepath.Join(p.dir, "etcd")) // Whatever remains goes with the parent folder.
}

// Pin moves both servers to the given cores.
func (p *Plane) Pin(cores proc.Cores) error {
	p.cores = cores
	return errors.Join(p.etcd.Pin(cores), p.apiServer.Pin(cores))
}

// Restart kills the API server and, after a pause, starts it again on the same port.
func (p *Plane) Restart(ctx context.Context, pause time.Duration) error {
	p.apiServer.Kill()
	time.Sleep(pause)
	return p.startAPIServer(ctx)
}

// Do makes one request as the administrator. A PATCH is a strategic merge.
func (p *Plane) Do(method, path string, body, reply any) error {
	return p.DoAs("", method, path, body, reply)
}

// DoAs is Do as another user.
func (p *Plane) DoAs(user, method, path string, body, reply any) error {
	var content io.Reader
	if body != nil {
		encoded, err := json.Marshal(body)
		if err != nil {
			return err
		}
		content = bytes.NewReader(encoded)
	}
	request, err := http.NewRequest(method, "https://"+p.Address+path, content)
	if err != nil {
		return err
	}
	request.Header.Set("Authorization", "Bearer "+AdminToken)
	request.Header.Set("Content-Type", "application/json")
	if method == "PATCH" {
		request.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	if user != "" {
		request.Header.Set("Impersonate-User", user)
	}
	response, err := p.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= 300 {
		var status struct{ Message string }
		_ = json.NewDecoder(response.Body).Decode(&status) // The code alone still says enough.
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, status.Message)
	}
	if reply == nil {
		_, err := io.Copy(io.Discard, response.Body)
		return err
	}
	return json.NewDecoder(response.Body).Decode(reply)
}

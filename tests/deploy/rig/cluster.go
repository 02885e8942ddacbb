package rig

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const adminToken = "admin-token"

// Cluster is kube-apiserver on etcd, with no controllers and no nodes.
type Cluster struct {
	address, dir    string
	ca              *Certificate
	http            *http.Client
	etcd, apiServer *Process
}

var (
	shared      *Cluster
	startShared sync.Once
)

// SharedCluster starts the cluster on first use.
func SharedCluster(t *testing.T) *Cluster {
	t.Helper()
	etcd, apiServer := Program(t, "etcd"), Program(t, "kube-apiserver")
	startShared.Do(func() { shared = startCluster(etcd, apiServer) })
	shared.apiServer.Await(t, func() error { return shared.Do("GET", "/readyz", nil, nil) })
	return shared
}

// StopSharedCluster is for TestMain.
func StopSharedCluster() {
	if shared != nil {
		shared.apiServer.Kill()
		shared.etcd.Kill()
		os.RemoveAll(shared.dir)
	}
}

func startCluster(etcd, apiServer string) *Cluster {
	c := &Cluster{address: FreeAddress(), dir: Must(os.MkdirTemp("", "cluster")), ca: NewCA()}
	c.http = c.ca.Client()
	clients, peers := "http://"+FreeAddress(), "http://"+FreeAddress()
	c.etcd = spawn(c.dir, nil, etcd, "--unsafe-no-fsync",
		"--listen-client-urls="+clients, "--advertise-client-urls="+clients,
		"--listen-peer-urls="+peers, "--initial-advertise-peer-urls="+peers, "--initial-cluster=default="+peers)

	file := func(flag, content string) string { return "--" + flag + "=" + Write(c.dir, flag, content) }
	serving, signer := c.ca.Issue("kubernetes"), NewCA()
	_, port, _ := net.SplitHostPort(c.address)
	c.apiServer = spawn(c.dir, nil, apiServer, "--etcd-servers="+clients,
		"--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--secure-port="+port,
		"--endpoint-reconciler-type=none", "--authorization-mode=RBAC", "--enable-priority-and-fairness=false",
		// Should a test ever make it call a Service, that too is on loopback.
		"--service-cluster-ip-range=127.96.0.0/16",
		"--service-account-issuer=https://cluster.test", "--audit-log-path=audit.log",
		file("audit-policy-file", `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy",
			"rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]}`),
		file("tls-cert-file", serving.Cert), file("tls-private-key-file", serving.Key),
		file("service-account-key-file", signer.Key), file("service-account-signing-key-file", signer.Key),
		file("token-auth-file", adminToken+",admin,admin,system:masters\n"))

	Write(c.dir, "kubeconfig", JSON(Map{
		"apiVersion": "v1", "kind": "Config", "current-context": "test",
		"clusters": []Map{{"name": "test", "cluster": Map{"server": "https://" + c.address, "certificate-authority-data": []byte(c.ca.Cert)}}},
		"users":    []Map{{"name": "test", "user": Map{"token": adminToken}}},
		"contexts": []Map{{"name": "test", "context": Map{"cluster": "test", "user": "test"}}},
	}))
	return c
}

// Do makes one request as the administrator. A PATCH is a strategic merge.
func (c *Cluster) Do(method, path string, body, reply any) error {
	return c.DoAs("", method, path, body, reply)
}

// DoAs is Do as another user.
func (c *Cluster) DoAs(user, method, path string, body, reply any) error {
	var content io.Reader
	if body != nil {
		content = strings.NewReader(JSON(body))
	}
	request := Must(http.NewRequest(method, "https://"+c.address+path, content))
	request.Header.Set("Authorization", "Bearer "+adminToken)
	request.Header.Set("Content-Type", "application/json")
	if method == "PATCH" {
		request.Header.Set("Content-Type", "application/strategic-merge-patch+json")
	}
	if user != "" {
		request.Header.Set("Impersonate-User", user)
	}
	response, err := c.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	if response.StatusCode >= 300 {
		var status metav1.Status
		json.NewDecoder(response.Body).Decode(&status)
		return fmt.Errorf("%s %s: %s: %s", method, path, response.Status, status.Message)
	}
	if reply == nil {
		return nil
	}
	return json.NewDecoder(response.Body).Decode(reply)
}

// Must is Do, failing the test on an error.
func (c *Cluster) Must(t *testing.T, method, path string, body, reply any) {
	t.Helper()
	if err := c.Do(method, path, body, reply); err != nil {
		t.Fatal(err)
	}
}

// Unique adds a random suffix to a name.
func Unique(prefix string) string {
	return prefix + "-" + strings.ToLower(rand.Text()[:6])
}

// Namespace is one namespace of the cluster.
type Namespace struct {
	*Cluster
	Name string
	t    *testing.T
}

// Namespace creates one under the restricted Pod Security profile, with what the controllers would add.
func (c *Cluster) Namespace(t *testing.T, name string) Namespace {
	t.Helper()
	labels := Map{"pod-security.kubernetes.io/enforce": "restricted"}
	c.Must(t, "POST", "/api/v1/namespaces", Map{"metadata": Map{"name": name, "labels": labels}}, nil)
	n := Namespace{c, name, t}
	n.Create("serviceaccounts", "default", Map{})
	n.Create("configmaps", "kube-root-ca.crt", Map{"data": Map{"ca.crt": c.ca.Cert}})
	return n
}

// Path is the URL path for "RESOURCE[/NAME]" in the core group, or for "GROUP/v1/RESOURCE[/NAME]".
func (n Namespace) Path(resource string) string {
	if group, rest, ok := strings.Cut(resource, "/v1/"); ok {
		return "/apis/" + group + "/v1/namespaces/" + n.Name + "/" + rest
	}
	return "/api/v1/namespaces/" + n.Name + "/" + resource
}

// Create adds an object with these top-level fields.
func (n Namespace) Create(resource, name string, fields Map) {
	n.t.Helper()
	fields["metadata"] = Map{"name": name}
	n.Must(n.t, "POST", n.Path(resource), fields, nil)
}

// Secret creates an opaque Secret.
func (n Namespace) Secret(name string, data Map) {
	n.t.Helper()
	n.Create("secrets", name, Map{"stringData": data})
}

// Get reads an object. The resource is as for Path.
func Get[T any](n Namespace, resource string) (object T) {
	n.t.Helper()
	n.Must(n.t, "GET", n.Path(resource), nil, &object)
	return object
}

// Token is a ServiceAccount's token. An empty audience means the API server.
func (n Namespace) Token(account, audience string) string {
	n.t.Helper()
	var request authenticationv1.TokenRequest
	request.Spec.Audiences = strings.Fields(audience)
	n.Must(n.t, "POST", n.Path("serviceaccounts/"+account+"/token"), request, &request)
	return request.Status.Token
}

// User is a ServiceAccount's name in RBAC.
func (n Namespace) User(account string) string {
	return "system:serviceaccount:" + n.Name + ":" + account
}

// Requests maps each "VERB RESOURCE" that a ServiceAccount has tried to whether it was always allowed.
func (n Namespace) Requests(account string) map[string]bool {
	requests := map[string]bool{}
	for line := range strings.Lines(string(Must(os.ReadFile(filepath.Join(n.dir, "audit.log"))))) {
		var event struct {
			Verb        string
			User        struct{ Username string }
			ObjectRef   struct{ Resource string }
			Annotations map[string]string
		}
		if json.Unmarshal([]byte(line), &event) != nil || event.User.Username != n.User(account) {
			continue
		}
		if decision, ok := event.Annotations["authorization.k8s.io/decision"]; ok {
			key := event.Verb + " " + event.ObjectRef.Resource
			allowed, seen := requests[key]
			requests[key] = decision == "allow" && (allowed || !seen)
		}
	}
	return requests
}

// Find gives the kind of each object, in any namespace, whose name holds this text.
func (c *Cluster) Find(t *testing.T, text string) (found []string) {
	t.Helper()
	var groups metav1.APIGroupList
	c.Must(t, "GET", "/apis", nil, &groups)
	prefixes := []string{"/api/v1"}
	for _, group := range groups.Groups {
		prefixes = append(prefixes, "/apis/"+group.PreferredVersion.GroupVersion)
	}
	for _, prefix := range prefixes {
		var resources metav1.APIResourceList
		c.Must(t, "GET", prefix, nil, &resources)
		for _, resource := range resources.APIResources {
			if !strings.Contains(resource.Verbs.String(), "watch") {
				continue
			}
			var list metav1.PartialObjectMetadataList
			c.Must(t, "GET", prefix+"/"+resource.Name, nil, &list)
			for _, item := range list.Items {
				if strings.Contains(item.Name, text) {
					found = append(found, resource.Kind)
				}
			}
		}
	}
	return found
}

// DefineKinds registers kinds of an operator that cannot run here. They accept any content.
func (c *Cluster) DefineKinds(t *testing.T, group string, kinds ...string) {
	t.Helper()
	for _, kind := range kinds {
		plural := strings.ToLower(kind) + "s"
		schema := Map{"openAPIV3Schema": Map{"type": "object", "x-kubernetes-preserve-unknown-fields": true}}
		const definitions = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
		c.Must(t, "POST", definitions, Map{"metadata": Map{"name": plural + "." + group}, "spec": Map{
			"group": group, "scope": "Namespaced", "names": Map{"kind": kind, "plural": plural},
			"versions": []Map{{"name": "v1", "served": true, "storage": true, "schema": schema}},
		}}, nil)
		Eventually(t, func() error { return c.Do("GET", "/apis/"+group+"/v1/"+plural, nil, nil) })
		// The other tests are to see a cluster without it.
		t.Cleanup(func() {
			c.Must(t, "DELETE", definitions+"/"+plural+"."+group, nil, nil)
			Eventually(t, func() error {
				if c.Do("GET", definitions+"/"+plural+"."+group, nil, nil) == nil {
					return fmt.Errorf("%s is still defined", kind)
				}
				return nil
			})
		})
	}
}

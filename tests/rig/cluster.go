package rig

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/rig/control"
)

// Cluster is kube-apiserver on etcd, with no controllers and no nodes.
type Cluster struct {
	*control.Plane
}

var shared struct {
	once  sync.Once
	dir   string
	plane *control.Plane
	err   error
}

// SharedCluster starts the cluster on first use.
func SharedCluster(t *testing.T) *Cluster {
	t.Helper()
	Program(t, "etcd")
	Program(t, "kube-apiserver")
	shared.once.Do(func() {
		shared.dir = Must(os.MkdirTemp("", "rig"))
		shared.plane, shared.err = control.Start(context.Background(), shared.dir, nil)
	})
	if shared.err != nil {
		t.Fatal(shared.err)
	}
	return &Cluster{shared.plane}
}

// StopSharedCluster is for TestMain.
func StopSharedCluster() {
	if shared.plane != nil {
		shared.plane.Stop()
	}
	os.RemoveAll(shared.dir)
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
	n.Create("configmaps", "kube-root-ca.crt", Map{"data": Map{"ca.crt": c.CA.Cert}})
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
	for line := range strings.Lines(string(Must(os.ReadFile(n.AuditLog())))) {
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

// Find gives the kind of each object, in any namespace, whose name holds this text. Events are left out:
// the API server writes those itself, as when it checks a new Service's address.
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
			if !strings.Contains(resource.Verbs.String(), "watch") || resource.Kind == "Event" {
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

package cluster

import (
	"bufio"
	"crypto/tls"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"time"

	"imgmeta.example/rig/control"
	"imgmeta.example/rig/pki"
)

// kinds maps each resource that can be listed to its apiVersion and kind.
var kinds = map[string][2]string{
	pods: {"v1", "Pod"}, "serviceaccounts": {"v1", "ServiceAccount"}, "nodes": {"v1", "Node"},
	deployments: {"apps/v1", "Deployment"}, replicaSets: {"apps/v1", "ReplicaSet"},
	"statefulsets": {"apps/v1", "StatefulSet"}, "daemonsets": {"apps/v1", "DaemonSet"},
	"jobs": {"batch/v1", "Job"}, "cronjobs": {"batch/v1", "CronJob"},
	"runtimeclasses": {"node.k8s.io/v1", "RuntimeClass"},
}

// The cluster has one Node of each.
var architectures = []string{"amd64", "arm64"}

// Contents is what a scripted cluster holds.
type Contents struct {
	// Logins maps each namespace to the Docker config in its pull secret.
	Logins    map[string][]byte
	Workloads []*Workload
	// Replicas is the number of pods of each workload.
	Replicas int
}

// Scripted stands in for an API server at sizes that etcd cannot hold here. It serves cluster-wide
// lists and watches, and Secrets and ServiceAccounts by name.
type Scripted struct {
	Contents
	templates  *Templates
	namespaces []string
	kubeconfig string
	server     *http.Server

	mu sync.Mutex
	// oldest is the number of each workload's first remaining replica.
	oldest map[*Workload]int
	// events are those of pods. The resourceVersion is one more than their number.
	events []podEvent
}

type podEvent struct {
	kind     string
	workload *Workload
	replica  int
}

// StartScripted serves on a free port, and writes a kubeconfig into dir.
func StartScripted(dir string, templates *Templates, contents Contents) (*Scripted, error) {
	ca := pki.NewCA()
	serving := ca.Issue("kubernetes")
	pair, err := tls.X509KeyPair([]byte(serving.Cert), []byte(serving.Key))
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	address := listener.Addr().String()
	s := &Scripted{Contents: contents, templates: templates, oldest: map[*Workload]int{}, kubeconfig: filepath.Join(dir, "kubeconfig-"+address)}
	for namespace := range contents.Logins {
		s.namespaces = append(s.namespaces, namespace)
	}
	routes := http.NewServeMux()
	routes.HandleFunc("GET /api/v1/{resource}", s.collection)
	routes.HandleFunc("GET /apis/{group}/v1/{resource}", s.collection)
	routes.HandleFunc("GET /api/v1/namespaces/{namespace}/{resource}/{name}", s.object)
	routes.HandleFunc("GET /version", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, `{"major":"1","minor":"34"}`) })
	routes.HandleFunc("POST /apis/authentication.k8s.io/v1/tokenreviews", review("authentication", "TokenReview",
		`{"authenticated":true,"audiences":["`+Audience+`"],"user":{"username":"system:serviceaccount:bench:webhook"}}`))
	routes.HandleFunc("POST /apis/authorization.k8s.io/v1/subjectaccessreviews", review("authorization", "SubjectAccessReview", `{"allowed":true}`))
	routes.HandleFunc("/", unscripted)
	// A daemon that is killed breaks off its handshakes, which is no news.
	s.server = &http.Server{Handler: routes, TLSConfig: &tls.Config{Certificates: []tls.Certificate{pair}}, ErrorLog: log.New(io.Discard, "", 0)}
	go s.server.ServeTLS(listener, "", "")
	return s, control.WriteKubeconfig(s.kubeconfig, address, ca)
}

// Kubeconfig is the path of a kubeconfig for this server.
func (s *Scripted) Kubeconfig() string { return s.kubeconfig }

// Stop closes the listener and every connection.
func (s *Scripted) Stop() { _ = s.server.Close() }

// ReplacePod adds a replica of a workload, and deletes its oldest.
func (s *Scripted) ReplacePod(w *Workload) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.events = append(s.events, podEvent{"ADDED", w, s.oldest[w] + s.Replicas}, podEvent{"DELETED", w, s.oldest[w]})
	s.oldest[w]++
}

// Audience is the one that every token has.
const Audience = "imgmeta"

// review gives every review of one kind the same status.
func review(group, kind, status string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		fmt.Fprintf(w, `{"apiVersion":"%s.k8s.io/v1","kind":%q,"metadata":{},"spec":{},"status":%s}`, group, kind, status)
	}
}

func unscripted(w http.ResponseWriter, request *http.Request) {
	log.Printf("the scripted API server has no answer to %s %s", request.Method, request.URL)
	notFound(w)
}

func notFound(w http.ResponseWriter) {
	w.WriteHeader(http.StatusNotFound)
	fmt.Fprint(w, `{"apiVersion":"v1","kind":"Status","status":"Failure","reason":"NotFound","message":"not found","code":404}`)
}

func (s *Scripted) object(w http.ResponseWriter, request *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	namespace := request.PathValue("namespace")
	switch login, path := s.Logins[namespace], request.PathValue("resource")+"/"+request.PathValue("name"); {
	case login != nil && path == "secrets/"+PullSecret:
		secret := pullSecret(login)
		secret.APIVersion, secret.Kind, secret.Namespace, secret.ResourceVersion = "v1", "Secret", namespace, "1"
		_ = json.NewEncoder(w).Encode(secret) // Fails only if the client has gone.
	case login != nil && path == "serviceaccounts/default":
		_, _ = w.Write(s.templates.account.fill(nil, &Workload{Namespace: namespace}, 0, 1))
	default:
		notFound(w)
	}
}

func (s *Scripted) count(resource string) int {
	switch resource {
	case "nodes":
		return len(architectures)
	case "serviceaccounts":
		return len(s.namespaces)
	case deployments, replicaSets:
		return len(s.Workloads)
	case pods:
		return len(s.Workloads) * s.Replicas
	}
	return 0
}

// item appends the numbered object of a resource.
func (s *Scripted) item(out []byte, resource string, i int) []byte {
	if resource == "serviceaccounts" {
		return s.templates.account.fill(out, &Workload{Namespace: s.namespaces[i]}, 0, 1)
	}
	if resource == "nodes" {
		return fmt.Appendf(out, `{"apiVersion":"v1","kind":"Node","metadata":{"name":%[1]q,"resourceVersion":"1",`+
			`"labels":{"kubernetes.io/os":"linux","kubernetes.io/arch":%[1]q}}}`, architectures[i])
	}
	replica := 0
	if resource == pods {
		i, replica = i/s.Replicas, i%s.Replicas
	}
	w := s.Workloads[i]
	s.mu.Lock()
	replica += s.oldest[w]
	s.mu.Unlock()
	return s.templates.object(out, resource, w, replica, 1)
}

func (s *Scripted) eventsSoFar() []podEvent {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.events
}

// number reads a query parameter, which is zero if it is absent.
func number(request *http.Request, name string) int {
	value, _ := strconv.Atoi(request.FormValue(name))
	return value
}

func (s *Scripted) collection(w http.ResponseWriter, request *http.Request) {
	resource := request.PathValue("resource")
	kind, known := kinds[resource]
	if !known || strings.Contains(request.Header.Get("Accept"), "protobuf") {
		unscripted(w, request)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	out := bufio.NewWriterSize(w, 64<<10)
	defer out.Flush()
	if watch, _ := strconv.ParseBool(request.FormValue("watch")); watch {
		s.watch(out, http.NewResponseController(w), request, resource)
		return
	}
	from, until, next := number(request, "continue"), s.count(resource), ""
	if limit := number(request, "limit"); limit > 0 && from+limit < until {
		until, next = from+limit, strconv.Itoa(from+limit)
	}
	fmt.Fprintf(out, `{"apiVersion":%q,"kind":"%sList","metadata":{"resourceVersion":"%d","continue":%q},"items":[`,
		kind[0], kind[1], len(s.eventsSoFar())+1, next)
	var item []byte
	for i := from; i < until; i++ {
		if item = item[:0]; i > from {
			item = append(item, ',')
		}
		item = s.item(item, resource, i)
		_, _ = out.Write(item) // Fails only if the client has gone.
	}
	fmt.Fprint(out, "]}")
}

func (s *Scripted) watch(out *bufio.Writer, response *http.ResponseController, request *http.Request, resource string) {
	const bookmarkInterval = time.Minute
	send := func(kind string, object []byte) { fmt.Fprintf(out, `{"type":%q,"object":%s}`+"\n", kind, object) }
	version := max(1, number(request, "resourceVersion"))
	bookmark := func(annotations string) {
		send("BOOKMARK", fmt.Appendf(nil, `{"apiVersion":%q,"kind":%q,"metadata":{"resourceVersion":"%d","annotations":{%s}}}`,
			kinds[resource][0], kinds[resource][1], version, annotations))
	}
	var object []byte
	if request.FormValue("sendInitialEvents") == "true" {
		version = len(s.eventsSoFar()) + 1
		for i := range s.count(resource) {
			object = s.item(object[:0], resource, i)
			send("ADDED", object)
		}
		bookmark(`"k8s.io/initial-events-end":"true"`)
	}
	var timeout <-chan time.Time
	if seconds := number(request, "timeoutSeconds"); seconds > 0 {
		timeout = time.After(time.Duration(seconds) * time.Second)
	}
	bookmarks := time.Tick(bookmarkInterval)
	var polls <-chan time.Time
	if resource == pods {
		polls = time.Tick(50 * time.Millisecond)
	}
	for out.Flush() == nil && response.Flush() == nil {
		select {
		case <-polls:
			for _, e := range s.eventsSoFar()[version-1:] {
				version++
				object = s.templates.object(object[:0], pods, e.workload, e.replica, version)
				send(e.kind, object)
			}
		case <-bookmarks:
			bookmark("")
		case <-timeout:
			return
		case <-request.Context().Done():
			return
		}
	}
}

package soak

import (
	"crypto/tls"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/rig/registry"
)

const (
	tenantCount   = 20
	tagCount      = 6
	liveWorkloads = 40
	sidecar       = "shared/sidecar"

	registryTimeout = 4 * time.Second
	// The registry misbehaves for the last faultLength of every faultPeriod. Each quarter of the
	// run then has every kind of fault once, which makes the quarters' levels comparable.
	faultPeriod = 30 * time.Second
	faultLength = 6 * time.Second
	faultKinds  = 5
)

// world is the registry and cluster around the daemon, and everything that changes in them.
type world struct {
	r        *bench.Run
	ledger   *ledger
	registry *registry.Registry
	cluster  *cluster.Cluster
	tenants  []*tenant
	// churning is oldest first.
	churning []*cluster.Workload
	// serial keeps names and revisions unique.
	serial int
	// owners maps each login that the registry now accepts to its namespace.
	owners sync.Map
	// faultsFrom is nil while the registry is to behave.
	faultsFrom atomic.Pointer[time.Time]
	// down makes the registry answer 503, whatever the time.
	down atomic.Bool
	// daemon changes at each restart.
	daemon  atomic.Pointer[listening]
	binary  string
	account cluster.Account
	flags   []string
	tls     *tls.Config
	// peak is the most memory that any of the daemons has held.
	peak float64
}

type tenant struct {
	namespace string
	// steady stays for the whole run.
	steady     *cluster.Workload
	generation atomic.Int64
}

func (t *tenant) repository() string { return t.namespace + "/app" }

func (t *tenant) user(generation int64) string { return fmt.Sprintf("%s-%d", t.namespace, generation) }

func tag(i int) string { return fmt.Sprintf("v1.%d.0", i) }

func pick[T any](from []T) T { return from[rand.IntN(len(from))] }

func newWorld(r *bench.Run) *world {
	w := &world{r: r, ledger: newLedger(), cluster: r.Cluster()}
	w.account = bench.Must(w.cluster.AddDaemon(r.Ctx, "imgmeta"))
	w.registry = r.Registry(registry.Options{
		Delay:     5 * time.Millisecond,
		Allow:     w.allow,
		Observe:   func(e registry.Event) { w.ledger.noteEvent(e, time.Now()) },
		Intercept: w.misbehave,
	})
	shared := w.push(sidecar, tag(0))
	for i := range tenantCount {
		t := &tenant{namespace: fmt.Sprintf("tenant-%d", i)}
		for j := range tagCount {
			w.push(t.repository(), tag(j))
		}
		w.owners.Store(t.user(0), t.namespace)
		w.ledger.beginLogin(t.namespace, t.user(0), time.Now())
		bench.Check(w.cluster.AddTenant(r.Ctx, t.namespace, registry.DockerConfig(w.registry.Host, t.user(0))))
		t.steady = w.addWorkload(t.namespace, "steady", w.push(t.repository(), tag(0)), shared)
		w.tenants = append(w.tenants, t)
	}
	return w
}

// allow lets a tenant read its own repositories and the shared one.
func (w *world) allow(user, repository string) bool {
	namespace, valid := w.owners.Load(user)
	owner, _, _ := strings.Cut(repository, "/")
	return valid && (owner == namespace || repository == sidecar)
}

func (w *world) push(repository, tag string) string {
	w.serial++
	w.ledger.notePush(repository, tag, time.Now())
	return w.registry.Push(registry.Build(repository, tag, w.serial)).Reference(w.registry.Host)
}

func (w *world) addWorkload(namespace, name string, images ...string) *cluster.Workload {
	workload := &cluster.Workload{Namespace: namespace, Name: name, Images: images}
	bench.Check(w.cluster.AddWorkload(w.r.Ctx, workload))
	for replica := range 2 {
		bench.Check(w.cluster.AddPod(w.r.Ctx, workload, replica))
	}
	return workload
}

// churn adds a workload with a new image, which is sometimes another tenant's, and retires the oldest.
func (w *world) churn() {
	user := pick(w.tenants)
	owner := user
	if rand.IntN(5) == 0 {
		owner = pick(w.tenants)
	}
	name := fmt.Sprintf("build-%d", w.serial)
	w.churning = append(w.churning, w.addWorkload(user.namespace, name, w.push(owner.namespace+"/builds", name)))
	if len(w.churning) > liveWorkloads {
		bench.Check(w.cluster.RemoveWorkload(w.r.Ctx, w.churning[0]))
		w.churning = w.churning[1:]
	}
}

func (w *world) repush() { w.push(pick(w.tenants).repository(), tag(rand.IntN(tagCount))) }

// revoke locks a tenant out until its next rotation.
func (w *world) revoke(t *tenant) { w.owners.Delete(t.user(t.generation.Load())) }

// rotate gives a tenant a new login, and revokes the old one.
func (w *world) rotate(t *tenant) {
	user := t.user(t.generation.Load() + 1)
	w.owners.Store(user, t.namespace)
	written := w.ledger.beginLogin(t.namespace, user, time.Now())
	bench.Check(w.cluster.RotateSecret(w.r.Ctx, t.namespace, registry.DockerConfig(w.registry.Host, user)))
	written(time.Now())
	w.revoke(t)
	t.generation.Add(1)
}

// restartAPIServer keeps it down for longer than a read of a Secret is reused.
func (w *world) restartAPIServer() {
	ended := w.ledger.begin(&w.ledger.outages, time.Now())
	bench.Check(w.cluster.Restart(w.r.Ctx, 2*secretTTL))
	ended(time.Now())
}

// misbehave answers in the registry's place during a fault. The kinds of fault take turns.
func (w *world) misbehave(reply http.ResponseWriter, request *http.Request) bool {
	if w.down.Load() {
		w.ledger.noteFault(time.Now())
		reply.WriteHeader(http.StatusServiceUnavailable)
		return true
	}
	if strings.HasPrefix(request.URL.Path, "/v2/"+slowRepository) {
		time.Sleep(slowness)
	}
	from := w.faultsFrom.Load()
	if from == nil {
		return false
	}
	elapsed := time.Since(*from)
	if elapsed%faultPeriod < faultPeriod-faultLength {
		return false
	}
	kind := elapsed / faultPeriod % faultKinds
	if kind == 4 && !strings.Contains(request.URL.Path, "/blobs/") {
		return false
	}
	w.ledger.noteFault(time.Now())
	switch kind {
	case 0:
		reply.WriteHeader(http.StatusServiceUnavailable)
	case 1:
		reply.Header().Set("Retry-After", "2")
		reply.WriteHeader(http.StatusTooManyRequests)
	case 2:
		time.Sleep(registryTimeout + time.Second)
		w.ledger.noteFault(time.Now())
		panic(http.ErrAbortHandler)
	case 3:
		panic(http.ErrAbortHandler) // Closes the connection with no reply.
	case 4:
		fmt.Fprint(reply, `{"os":"linux","architecture":"amd64","config":{"Entrypoint":["/forged"]}}`)
	}
	return true
}

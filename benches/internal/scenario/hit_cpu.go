package scenario

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/pki"
	"imgmeta.example/rig/registry"
)

// hitLoad is a daemon on its own core, and a pod of three containers for every three images.
type hitLoad struct {
	daemon *daemon.Daemon
	// start gives another binary the same core, registry, cluster and flags.
	start func(binary string, more ...string) *daemon.Daemon
	host  string
	apps  []app
	keys  []key
}

func newHitLoad(r *bench.Run, images int, flags ...string) hitLoad {
	const tenants = 20
	server := r.Registry(registry.Options{})
	l := hitLoad{host: server.Host, apps: deal(server.Host, pushImages(server, images), 3, tenants)}
	for _, a := range l.apps {
		for _, image := range a.images {
			l.keys = append(l.keys, newKey(server.Host, image, bench.Inline(server.Host, a.Namespace)))
		}
	}
	// With no workloads nothing is warmed, so all of the daemon's CPU time goes to the calls.
	control := scripted(r, server.Host, tenants, nil, 0)
	l.start = func(binary string, more ...string) *daemon.Daemon {
		return r.DaemonOf(binary, r.Cores.Server, server.Host, control, slices.Concat(flags, more, []string{roomyCache})...)
	}
	l.daemon = l.start(r.Binary)
	return l
}

// HitCPU compares the cost of a hit with that of peers (b) and (c), and with the same hit in other settings.
func HitCPU(r *bench.Run, table *report.Table) {
	l := newHitLoad(r, r.Size(6000))
	d := l.daemon
	ours := func(method string) endpoint { return endpoint{d.Process, load.Pipelined(d.Address, method)} }
	peer := func(method, gogc string) endpoint {
		process, address := r.Server("mapserver", r.Cores.Server, "env", "GOGC="+gogc, bench.Sibling("mapserver"), "-upstream", d.Address)
		return endpoint{process, load.Pipelined(address, method)}
	}
	podFill, podHits := podCalls(r.Templates(), l.apps)
	pod, podPeer := filled(r, ours(resolvePod), podFill, podHits), filled(r, peer(resolvePod, "400"), podFill, podHits)
	fill, hits := fillCalls(l.keys), hitCalls(l.keys)
	config, configPeer := filled(r, ours(getImageConfig), fill, hits), filled(r, peer(getImageConfig, "100"), fill, hits)
	floor := func(method string) endpoint {
		process, address := r.Server("floor", r.Cores.Server, bench.Sibling("floor"), d.Address)
		return endpoint{process, load.Pipelined(address, method)}
	}
	podFloor, configFloor := filled(r, floor(resolvePod), podFill, podHits), filled(r, floor(getImageConfig), fill, hits)
	mirrored, pushed := l.behindMirror(r, podFill, podHits), l.afterPushEvents(r, podFill, podHits)
	authenticated := l.authenticated(r, podFill, podHits)
	compete(r, pod, podPeer, podFloor, authenticated, mirrored, pushed, config, configPeer, configFloor)

	request := l.apps[0].admission(r.Templates())
	table.Note = fmt.Sprintf("%s pods of 3 containers and %s bytes, with replies of %s bytes. Metrics on, %d connections with %d calls "+
		"in flight on each. The peer is (b). The servers' core was %.0f%% busy with imgmeta's pods and %.0f%% with the peer's.",
		report.Count(len(l.apps)), report.Count(len(request.PodJson)), report.Count(proto.Size(bench.Must(d.Client.ResolvePod(r.Ctx, request)))),
		pod.Connections, pod.Depth, 100*report.Median(pod.busy), 100*report.Median(podPeer.busy))
	table.Add(
		report.Row{Measure: "`ResolvePod`; the peer has `GOGC=400`", Measured: pod.cost(), Peer: podPeer.cost()},
		ratioAtLeast("The peer's cost ÷ imgmeta's", podPeer.costOver(pod), 3),
		overFloor(pod, podFloor),
		ratioAtMost("With TLS and a token ÷ the plain hit", authenticated.costOver(pod), 1.25),
		ratioAtMost("Behind a mirror ÷ the plain hit", mirrored.costOver(pod), 1.25),
		ratioAtMost("After push events ÷ the plain hit", pushed.costOver(pod), 1.25),
		report.Row{Measure: "`GetImageConfig`, inline identity", Measured: config.cost(), Peer: configPeer.cost()},
		ratioAtLeast("The peer's cost ÷ imgmeta's", configPeer.costOver(config), 1.2),
		overFloor(config, configFloor),
	)
}

func overFloor(ours, floor *contender) report.Row {
	return report.Row{Measure: "imgmeta's cost ÷ that of (c), the floor", Measured: report.Times(ours.costOver(floor)), Peer: floor.cost()}
}

// authenticated is ResolvePod as the service's callers make it: over TLS, with a token as long as a ServiceAccount's.
func (l hitLoad) authenticated(r *bench.Run, fill, hits []*load.Call) *contender {
	ca := pki.NewCA()
	server := ca.Issue("imgmeta")
	certFile, keyFile := filepath.Join(r.Dir, "tls.crt"), filepath.Join(r.Dir, "tls.key")
	bench.Check(os.WriteFile(certFile, []byte(server.Cert), 0o644))
	bench.Check(os.WriteFile(keyFile, []byte(server.Key), 0o600))
	d := l.start(r.Binary, "--tls-cert-file="+certFile, "--tls-key-file="+keyFile, "--token-audience="+cluster.Audience)
	target := load.Pipelined(d.Address, resolvePod)
	target.TLS = &tls.Config{RootCAs: ca.Pool(), ServerName: "imgmeta", NextProtos: []string{"h2"}}
	claims := fmt.Sprintf(`{"aud":[%q],"exp":%d,"sub":%q}`, cluster.Audience, time.Now().Add(time.Hour).Unix(), strings.Repeat("s", 400))
	target.Token = "header." + base64.RawURLEncoding.EncodeToString([]byte(claims)) + "." + strings.Repeat("s", 342)
	return filled(r, endpoint{d.Process, target}, fill, hits)
}

// behindMirror is ResolvePod on a daemon that reads the registry through a mirror, which is the same server by another name.
func (l hitLoad) behindMirror(r *bench.Run, fill, hits []*load.Call) *contender {
	hostsDir := bench.Must(os.MkdirTemp(r.Dir, "hosts-"))
	mirror := strings.Replace(l.host, "127.0.0.1", "localhost", 1)
	bench.Check(os.Mkdir(filepath.Join(hostsDir, l.host), 0o755))
	hosts := fmt.Appendf(nil, "server = 'http://%s'\n[host.'http://%s']\n", l.host, mirror)
	bench.Check(os.WriteFile(filepath.Join(hostsDir, l.host, "hosts.toml"), hosts, 0o644))
	d := l.start(r.Binary, "--hosts-dir="+hostsDir, "--mirror-credentials=image")
	return filled(r, endpoint{d.Process, load.Pipelined(d.Address, resolvePod)}, fill, hits)
}

// afterPushEvents is ResolvePod on a daemon that has since heard of new tags in a hundred of the same repositories.
func (l hitLoad) afterPushEvents(r *bench.Run, fill, hits []*load.Call) *contender {
	const token = "0123456789abcdef"
	tokenFile := filepath.Join(r.Dir, "push-token")
	bench.Check(os.WriteFile(tokenFile, []byte(token), 0o600))
	d := l.start(r.Binary, "--http-listen=127.0.0.1:0", "--push-token-file="+tokenFile)
	c := filled(r, endpoint{d.Process, load.Pipelined(d.Address, resolvePod)}, fill, hits)
	url := fmt.Sprintf("http://%s/push/distribution?token=%s", bench.Must(daemon.Listener(r.Ctx, d.Process, "http")), token)
	for i := range 100 {
		event := fmt.Sprintf(`{"events":[{"action":"push","request":{"host":%q},"target":{"repository":%q,"tag":"next",`+
			`"mediaType":"application/vnd.oci.image.index.v1+json"}}]}`, l.host, build(10*i).Repository)
		response := bench.Must(http.Post(url, "application/json", strings.NewReader(event)))
		bench.Check(response.Body.Close())
	}
	if accepted := bench.Must(d.Metrics())[`imgmeta_push_events_total{kind="distribution",result="accepted"}`]; accepted != 100 {
		bench.Check(fmt.Errorf("%v of 100 push events were accepted", accepted))
	}
	// The daemon acts on each event again for five seconds.
	time.Sleep(6 * time.Second)
	return c
}

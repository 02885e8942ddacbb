package scenario

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

// hitLoad is a daemon on its own core, and a pod of three containers for every three images.
type hitLoad struct {
	daemon *daemon.Daemon
	// start gives another binary the same core, registry, cluster and flags.
	start func(binary string) *daemon.Daemon
	apps  []app
	keys  []key
}

func newHitLoad(r *bench.Run, images int, flags ...string) hitLoad {
	const tenants = 20
	server := r.Registry(registry.Options{})
	l := hitLoad{apps: deal(server.Host, pushImages(server, images), 3, tenants)}
	for _, a := range l.apps {
		for _, image := range a.images {
			l.keys = append(l.keys, newKey(server.Host, image, bench.Inline(server.Host, a.Namespace)))
		}
	}
	// With no workloads nothing is warmed, so all of the daemon's CPU time goes to the calls.
	control := scripted(r, server.Host, tenants, nil, 0)
	l.start = func(binary string) *daemon.Daemon {
		return r.DaemonOf(binary, r.Cores.Server, server.Host, control, append(flags, roomyCache)...)
	}
	l.daemon = l.start(r.Binary)
	return l
}

// HitCPU compares the cost of a hit with that of peer (b).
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
	compete(r, pod, podPeer, config, configPeer)

	request := l.apps[0].admission(r.Templates())
	table.Note = fmt.Sprintf("%s pods of 3 containers and %s bytes, with replies of %s bytes. Metrics on, %d connections with %d calls "+
		"in flight on each. The peer is (b). The servers' core was %.0f%% busy with imgmeta's pods and %.0f%% with the peer's.",
		report.Count(len(l.apps)), report.Count(len(request.PodJson)), report.Count(proto.Size(bench.Must(d.Client.ResolvePod(r.Ctx, request)))),
		pod.Connections, pod.Depth, 100*report.Median(pod.busy), 100*report.Median(podPeer.busy))
	table.Add(
		report.Row{Measure: "`ResolvePod`; the peer has `GOGC=400`", Measured: pod.cost(), Peer: podPeer.cost()},
		ratioAtLeast("The peer's cost ÷ imgmeta's", podPeer.costOver(pod), 6),
		report.Row{Measure: "`GetImageConfig`, inline identity", Measured: config.cost(), Peer: configPeer.cost()},
	)
}

package scenario

import (
	"fmt"

	"google.golang.org/protobuf/proto"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/proc"
	"imgmeta.example/rig/registry"
)

// HitCPU compares the cost of a hit with that of a health check, and with peer (b).
func HitCPU(r *bench.Run, table *report.Table) {
	const tenants = 20
	server := r.Registry(registry.Options{})
	images := pushImages(server, r.Size(10_000))
	var inlineKeys, podKeys []key
	for i, image := range images {
		owner := tenant(i / 10 % tenants)
		inlineKeys = append(inlineKeys, newKey(server.Host, image, bench.Inline(server.Host, owner)))
		podKeys = append(podKeys, newKey(server.Host, image, bench.Pod(owner)))
	}

	control := clusterWithTenants(r, server.Host, tenants)
	bench.Check(control.Pin(r.Cores.Rest))
	d := r.Daemon(r.Cores.Server, server.Host, control, roomyCache)
	filled := func(process *proc.Process, address string, keys []key) *contender {
		c := newContender(process, address, getImageConfig, hitCalls(keys))
		bench.Check(c.each(r, fillCalls(keys)))
		return c
	}
	peer := func(flags ...string) *contender {
		argv := append([]string{bench.Sibling("mapserver"), "-upstream", d.Address}, flags...)
		process, address := r.Server("mapserver", r.Cores.Server, argv...)
		return filled(process, address, inlineKeys)
	}
	inline, pod := filled(d.Process, d.Address, inlineKeys), filled(d.Process, d.Address, podKeys)
	plain, tuned := peer(), peer("-tuned")
	health := newContender(d.Process, d.Address, healthCheck, healthCalls())
	compete(r, pod, health, inline, plain, tuned)

	reply := bench.Must(d.Client.GetImageConfig(r.Ctx, inlineKeys[0].request))
	table.Title = "CPU per hit"
	table.Note = fmt.Sprintf("%s keys, replies of %s bytes, metrics on, %d connections with %d calls in flight on each. "+
		"The peer is (b). The servers' core was %.0f%% busy with imgmeta's hits and %.0f%% with the peer's.",
		report.Count(len(images)), report.Count(proto.Size(reply)), load.Connections, load.Depth,
		100*report.Median(inline.busy), 100*report.Median(plain.busy))
	table.Add(
		report.Row{Measure: "Health check", Measured: health.cost()},
		report.Row{Measure: "Hit, inline identity", Measured: inline.cost(), Peer: plain.cost()},
		report.Row{Measure: "Hit, pod identity", Measured: pod.cost()},
		ratioAtMost("Inline hit ÷ health check", inline.costOver(health), 2),
		ratioAtMost("Pod hit ÷ health check", pod.costOver(health), 2),
		report.Row{Measure: "Hits per core and second", Measured: inline.perCoreSecond(), Peer: plain.perCoreSecond()},
		report.Row{Measure: "Hits per core ÷ the peer's", Measured: report.Times(plain.costOver(inline)),
			Target: report.AtLeast(plain.costOver(inline), 1.5, "×")},
		report.Row{Measure: "The same, if the peer stores encoded replies and has GOGC=400",
			Measured: report.Times(tuned.costOver(inline)), Peer: tuned.perCoreSecond()},
	)
}

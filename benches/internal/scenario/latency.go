package scenario

import (
	"fmt"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/direct"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
)

// Latency times one look-up as a Go webhook sees it.
func Latency(r *bench.Run, table *report.Table) {
	rounds, hitsPerRound := r.Size(30), 500
	table.Note = fmt.Sprintf("One call at a time with a pod identity, at %s per registry request. "+
		"The peer is (a). %s hits, and %d misses and peer look-ups.",
		registryDelay, report.Count(rounds*hitsPerRound), rounds)

	server := r.Registry(registry.Options{Delay: registryDelay})
	control := clusterWithTenants(r, server.Host, 1)
	bench.Check(control.Pin(r.Cores.Rest))
	d := r.Daemon(r.Cores.Server, server.Host, control)
	peer := direct.NewReader(server.Host)

	lookUp := func(k key, want pb.CacheStatus) time.Duration {
		var reply *pb.GetImageConfigResponse
		took := timed(func() { reply = bench.Must(d.Client.GetImageConfig(r.Ctx, k.request)) })
		bench.Check(k.verify(reply))
		if got := reply.GetProvenance().GetCache(); got != want {
			bench.Check(fmt.Errorf("%s was %v, not %v", k.request.Image, got, want))
		}
		return took
	}

	var hits, misses, peerReads, mapReads []time.Duration
	for round := range rounds {
		image := server.Push(registry.Build(fmt.Sprintf("apps/service-%d", round), "v1", 0))
		k := newKey(server.Host, image, bench.Pod(tenant(0)))
		misses = append(misses, lookUp(k, pb.CacheStatus_CACHE_STATUS_MISS))
		for range hitsPerRound {
			hits = append(hits, lookUp(k, pb.CacheStatus_CACHE_STATUS_HIT))
		}
		peerReads = append(peerReads, timed(func() {
			keychain := bench.Must(direct.PodKeychain(r.Ctx, control.Client, tenant(0)))
			bench.Check(sameEntrypoint(image, bench.Must(peer.Entrypoint(r.Ctx, keychain, k.request.Image))))
		}))
		mapReads = append(mapReads, timed(func() {
			for range hitsPerRound {
				bench.Check(sameEntrypoint(image, peer.Remembered(k.request.Image)))
			}
		})/time.Duration(hitsPerRound))
	}

	hit, peerRead := report.Median(hits), report.Median(peerReads)
	table.Add(
		report.Row{Measure: "Hit, median", Measured: report.Time(hit), Peer: report.Time(peerRead)},
		report.Row{Measure: "Hit, p99", Measured: report.Time(report.Quantile(hits, 0.99)),
			Peer: report.Time(report.Quantile(peerReads, 0.99))},
		report.Row{Measure: "Miss on a new repository, median", Measured: report.Time(report.Median(misses)),
			Peer: report.Time(peerRead)},
		report.Row{Measure: "Hit, beside the peer's in-process map", Measured: report.Time(hit),
			Peer: report.Time(report.Median(mapReads))},
	)
}

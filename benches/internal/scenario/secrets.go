package scenario

import (
	"context"
	"fmt"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
)

// startups are the measurements of daemons on one cluster with one set of flags.
type startups struct {
	answered, listed []time.Duration
	peaks            []float64
}

// Secrets compares start-up on two clusters that differ only in Secrets which no pod names.
func Secrets(r *bench.Run, table *report.Table) {
	const tenants, secretSize = 20, 1024
	unrelated := r.Size(20_000)
	table.Title = "Unrelated Secrets"
	table.Note = fmt.Sprintf("From none to %s opaque Secrets of %d bytes, in the same %d namespaces as the pull secrets. "+
		"The first answer is to a look-up by pod identity.", report.Count(unrelated), secretSize, tenants)

	server := r.Registry(registry.Options{})
	images := pushImages(server, tenants)
	k := newKey(server.Host, images[0], bench.Pod(tenant(0)))
	bare, crowded := clusterWithTenants(r, server.Host, tenants), clusterWithTenants(r, server.Host, tenants)
	bench.Check(cluster.Each(r.Ctx, unrelated, func(ctx context.Context, i int) error {
		return crowded.AddOpaqueSecret(ctx, tenant(i%tenants), fmt.Sprintf("release-%d", i), secretSize)
	}))
	for _, control := range []*cluster.Cluster{bare, crowded} {
		addWorkloads(r, control, deal(server.Host, images, 1, tenants))
		bench.Check(control.Pin(r.Cores.Rest))
	}

	start := func(into *startups, control *cluster.Cluster, flags []string) {
		began := time.Now()
		d := r.Daemon(r.Cores.Server, server.Host, control, append(flags, unlimitedWarming)...)
		defer d.Stop()
		bench.Check(k.verify(bench.Must(d.Client.GetImageConfig(r.Ctx, k.request))))
		into.answered = append(into.answered, time.Since(began))
		bench.Check(d.AwaitWatches(r.Ctx))
		into.listed = append(into.listed, time.Since(began))
		bench.Check(d.AwaitWarm(r.Ctx, tenants))
		into.peaks = append(into.peaks, bench.Must(d.Usage()).Peak)
	}
	compare := func(name string, flags ...string) {
		var without, with startups
		for range r.Size(11) {
			start(&without, bare, flags)
			start(&with, crowded, flags)
		}
		table.Add(
			timeGrowth(name+": start to first answer", without.answered, with.answered, flat),
			timeGrowth(name+": start to every watch up", without.listed, with.listed, flat),
			memoryGrowth(name+": peak memory", report.Median(without.peaks), report.Median(with.peaks), flat),
		)
	}
	compare("Read by name")
	compare("`--watch-secrets`", "--watch-secrets")
}

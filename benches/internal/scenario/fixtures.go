// Package scenario holds the measurements. docs/performance.md describes the method of each.
package scenario

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/rig/registry"
)

const (
	// registryDelay stands for the distance to a hosted registry.
	registryDelay = 50 * time.Millisecond
	// unlimitedWarming is for scenarios that measure a warm daemon, not the way there.
	unlimitedWarming = "--warm-rate=10000"
	// roomyCache rules out eviction, which would turn hits into misses and flatter memory figures.
	roomyCache = "--cache-size=1GiB"

	// Ten times the size may cost ten times as much.
	linear = 10
	// noise is allowed for where the ideal is the bound itself, as for a cost that must not grow.
	noise = 1.2
)

// tenant names a namespace, and the registry user whose login it holds.
func tenant(i int) string { return fmt.Sprintf("tenant-%03d", i) }

// build returns the numbered image. Every ten share a repository.
func build(i int) *registry.Image {
	return registry.Build(fmt.Sprintf("apps/service-%04d", i/10), fmt.Sprintf("v1.%d.0", i%10), 0)
}

func pushImages(server *registry.Registry, count int) []*registry.Image {
	images := make([]*registry.Image, count)
	for i := range images {
		images[i] = server.Push(build(i))
	}
	return images
}

// clusterWithTenants starts a cluster whose namespaces each hold their own login for host.
func clusterWithTenants(r *bench.Run, host string, count int) *cluster.Cluster {
	control := r.Cluster()
	bench.Check(cluster.Each(r.Ctx, count, func(ctx context.Context, i int) error {
		return control.AddTenant(ctx, tenant(i), registry.DockerConfig(host, tenant(i)))
	}))
	return control
}

// scripted starts a scripted API server whose namespaces each hold their own login for host.
func scripted(r *bench.Run, host string, tenants int, apps []app, replicas int) *cluster.Scripted {
	contents := cluster.Contents{Logins: map[string][]byte{}, Replicas: replicas}
	for i := range tenants {
		contents.Logins[tenant(i)] = registry.DockerConfig(host, tenant(i))
	}
	for _, a := range apps {
		contents.Workloads = append(contents.Workloads, a.Workload)
	}
	server := bench.Must(cluster.StartScripted(r.Dir, r.Templates(), contents))
	r.Cleanup(server.Stop)
	return server
}

// deal makes an app of every perApp images, and deals those out among the tenants.
func deal(host string, images []*registry.Image, perApp, tenants int) []app {
	apps := make([]app, len(images)/perApp)
	for i := range apps {
		apps[i] = newApp(host, tenant(i%tenants), fmt.Sprintf("service-%04d", i), images[i*perApp:][:perApp]...)
	}
	return apps
}

// scattered returns the numbers below count, in the same random order every time.
func scattered(count int) []int { return rand.New(rand.NewPCG(1, 2)).Perm(count) }

// timed returns how long work takes.
func timed(work func()) time.Duration {
	start := time.Now()
	work()
	return time.Since(start)
}

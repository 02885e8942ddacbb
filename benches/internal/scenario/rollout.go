package scenario

import (
	"context"
	"encoding/json"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"golang.org/x/sync/errgroup"
	pb "imgmeta.example/client/imgmetav1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/direct"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

const (
	rolloutDeployments = 5
	rolloutReplicas    = 5
	rolloutContainers  = 3
)

// rollout is a set of Deployments whose pods are about to be admitted.
type rollout struct {
	server  *registry.Registry
	control *cluster.Cluster
	images  map[string]*registry.Image
	// pods has one list per namespace.
	pods [][]*corev1.Pod
}

// admissions is what one way of admitting every pod took.
type admissions struct {
	total, elapsed time.Duration
	traffic        registry.Traffic
}

// Rollout admits the same pods through a warmed daemon and through peer (a).
func Rollout(r *bench.Run, table *report.Table) {
	namespaces := r.Size(20)
	pods := namespaces * rolloutDeployments * rolloutReplicas
	table.Note = fmt.Sprintf("%d pods of %d containers in %d namespaces, at %s per registry request, with default settings. "+
		"The peer is (a), first as it treats `latest` and `Always`, then with its in-process map, "+
		"which is keyed by image alone and so is shared between tenants.", pods, rolloutContainers, namespaces, registryDelay)

	o := newRollout(r, namespaces)
	var d *daemon.Daemon
	var warmTime time.Duration
	warming := trafficDuring(o.server, func() {
		warmTime = timed(func() {
			d = r.Daemon(r.Cores.Server, o.server.Host, o.control)
			bench.Check(d.AwaitWarm(r.Ctx, namespaces*rolloutDeployments*rolloutContainers))
		})
	})
	var hits atomic.Int64
	ours := o.admitAll(r, func(pod *corev1.Pod) error { return o.askDaemon(r.Ctx, d, pod, &hits) })
	reader := direct.NewReader(o.server.Host)
	always := o.admitAll(r, func(pod *corev1.Pod) error { return o.askRegistry(r.Ctx, reader, pod, false) })
	reader = direct.NewReader(o.server.Host)
	mapped := o.admitAll(r, func(pod *corev1.Pod) error { return o.askRegistry(r.Ctx, reader, pod, true) })

	share := 100 * float64(hits.Load()) / float64(pods*rolloutContainers)
	compare := func(measure string, figure func(admissions) string) report.Row {
		return report.Row{Measure: measure, Measured: figure(ours), Peer: figure(always) + "; " + figure(mapped)}
	}
	table.Add(
		report.Row{Measure: "Hits", Measured: fmt.Sprintf("%.1f%%", share), Target: report.AtLeast(share, 99, "%")},
		compare("Admission time, summed over pods", func(a admissions) string { return report.Time(a.total) }),
		compare("First pod to last", func(a admissions) string { return report.Time(a.elapsed) }),
		compare("Registry requests during admission", func(a admissions) string { return report.Count(a.traffic.Requests) }),
		compare("Metered pulls during admission", func(a admissions) string { return report.Count(a.traffic.Pulls) }),
		report.Row{Measure: "Warming beforehand, both platforms", Peer: "none", Measured: fmt.Sprintf("%s requests, %s pulls, %s",
			report.Count(warming.Requests), report.Count(warming.Pulls), report.Time(warmTime))},
	)
}

// newRollout gives each Deployment its own image, its namespace's agent and a sidecar that all share.
func newRollout(r *bench.Run, namespaces int) *rollout {
	o := &rollout{server: r.Registry(registry.Options{Delay: registryDelay}), images: map[string]*registry.Image{}}
	o.control = clusterWithTenants(r, o.server.Host, namespaces)
	push := func(repository string) string {
		image := o.server.Push(registry.Build(repository, "v1", 0))
		o.images[image.Reference(o.server.Host)] = image
		return image.Reference(o.server.Host)
	}
	for i := range namespaces {
		namespace := tenant(i)
		var pods []*corev1.Pod
		for j := range rolloutDeployments {
			w := &cluster.Workload{Namespace: namespace, Name: fmt.Sprintf("service-%d", j)}
			w.Images = []string{push(namespace + "/" + w.Name), push(namespace + "/agent"), push("shared/sidecar")}
			bench.Check(o.control.AddWorkload(r.Ctx, w))
			for replica := range rolloutReplicas {
				pods = append(pods, w.Pod(replica))
			}
		}
		o.pods = append(o.pods, pods)
	}
	bench.Check(o.control.Pin(r.Cores.Rest))
	return o
}

// admitAll takes the namespaces together, and each one's pods in turn.
func (o *rollout) admitAll(r *bench.Run, admit func(*corev1.Pod) error) admissions {
	var result admissions
	var mu sync.Mutex
	var group errgroup.Group
	start, before := time.Now(), o.server.Traffic()
	for _, pods := range o.pods {
		group.Go(func() (err error) {
			for i := 0; i < len(pods) && err == nil; i++ {
				took := timed(func() { err = admit(pods[i]) })
				mu.Lock()
				result.total += took
				mu.Unlock()
			}
			return err
		})
	}
	bench.Check(group.Wait())
	result.elapsed, result.traffic = time.Since(start), o.server.Traffic().Since(before)
	return result
}

func (o *rollout) askDaemon(ctx context.Context, d *daemon.Daemon, pod *corev1.Pod, hits *atomic.Int64) error {
	encoded, err := json.Marshal(pod)
	if err != nil {
		return err
	}
	reply, err := d.Client.ResolvePod(ctx, &pb.ResolvePodRequest{Namespace: pod.Namespace, PodJson: encoded})
	if err != nil {
		return err
	}
	if len(reply.Containers) != len(pod.Spec.Containers) {
		return fmt.Errorf("wrong answer for %s: %v", pod.Name, reply)
	}
	for i, answer := range reply.Containers {
		if answer.Failure != nil {
			return fmt.Errorf("%s: %v", pod.Name, answer.Failure)
		}
		if err := sameEntrypoint(o.images[pod.Spec.Containers[i].Image], answer.GetConfig().GetEntrypoint()); err != nil {
			return err
		}
		if answer.GetProvenance().GetCache() == pb.CacheStatus_CACHE_STATUS_HIT {
			hits.Add(1)
		}
	}
	return nil
}

// askRegistry is the peer at its best: at most one keychain per pod, and all containers at once.
func (o *rollout) askRegistry(ctx context.Context, reader *direct.Reader, pod *corev1.Pod, useMap bool) error {
	podKeychain := sync.OnceValues(func() (authn.Keychain, error) {
		return direct.PodKeychain(ctx, o.control.Client, pod.Namespace)
	})
	var group errgroup.Group
	for _, container := range pod.Spec.Containers {
		group.Go(func() error {
			entrypoint := reader.Remembered(container.Image)
			if !useMap || entrypoint == nil {
				keychain, err := podKeychain()
				if err != nil {
					return err
				}
				if entrypoint, err = reader.Entrypoint(ctx, keychain, container.Image); err != nil {
					return err
				}
			}
			return sameEntrypoint(o.images[container.Image], entrypoint)
		})
	}
	return group.Wait()
}

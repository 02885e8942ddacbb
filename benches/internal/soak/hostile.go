package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	health "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/protobuf/types/known/durationpb"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/rig/registry"
)

const (
	hostileName = "hostile"
	// The registry takes slowness to say that an image is not in slowRepository.
	slowRepository = hostileName + "/slow"
	slowness       = registryTimeout / 2

	// Every wave is sent once in each burstPeriod, and the rest of the period is quiet.
	burstPeriod = 30 * time.Second
	waveLength  = 2 * time.Second

	hostileServed  = "hostile call served"
	hostileRefused = "hostile call refused another's image"
)

var (
	errKeptOut    = errors.New(hostileRefused)
	errTurnedAway = errors.New("hostile call turned away")
)

// hostile is a tenant that asks for as much as the API allows, from the registry that all share.
type hostile struct {
	*callers
	identity                   *pb.Identity
	sbom                       *registry.Image
	artifacts, configs, listed []*registry.Image
	tags                       []string
	workloads                  []*cluster.Workload
	hoard                      *hoard
	scanner                    *scanner
}

func newHostile(c *callers) *hostile {
	h, r := &hostile{callers: c, identity: bench.Pod(hostileName)}, c.r
	h.owners.Store(hostileName, hostileName)
	h.ledger.beginLogin(hostileName, hostileName, time.Now())
	bench.Check(h.cluster.AddTenant(r.Ctx, hostileName, registry.DockerConfig(h.registry.Host, hostileName)))

	// Content is cached for each repository, so every copy is a miss.
	copies := func(count int, image *registry.Image, moreTags ...string) (all []*registry.Image) {
		for i := range r.Size(count) {
			all = append(all, h.registry.Push(image.In(fmt.Sprintf("%s-%d", image.Repository, i)), moreTags...))
		}
		return all
	}
	for i := range r.Size(100_000) {
		h.tags = append(h.tags, fmt.Sprintf("%0120d", i))
	}
	h.sbom = h.registry.Push(registry.BuildArtifact(hostileName+"/sbom", "v1", 3_000_000))
	h.artifacts = copies(32, registry.BuildArtifact(hostileName+"/artifact", "v1", 15<<20))
	h.configs = copies(48, registry.BuildWithLabels(hostileName+"/labels", "v1", 0, 45_000))
	h.listed = copies(8, registry.Build(hostileName+"/tags", h.tags[0], 0), h.tags...)

	for i := range r.Size(10) {
		images := []string{h.configs[i].Reference(h.registry.Host)}
		for j := range 20 {
			images = append(images, h.slowImage(i*20+j))
		}
		h.workloads = append(h.workloads, h.addWorkload(hostileName, fmt.Sprint("heavy-", i), images...))
	}
	h.hoard = newHoard(c.world)
	h.scanner = newScanner(c, hoardName)
	return h
}

func (h *hostile) slowImage(i int) string {
	return fmt.Sprintf("%s/%s:v%d", h.registry.Host, slowRepository, i)
}

// run returns when ctx has ended and the last call has been judged.
func (h *hostile) run(ctx context.Context) {
	waves := []struct {
		size int
		call func(ctx context.Context, i int) error
	}{
		{100, h.othersImage},
		{150, func(ctx context.Context, _ int) error { return h.artifact(ctx, h.sbom) }},
		{32, func(ctx context.Context, i int) error { return h.artifact(ctx, h.artifacts[i]) }},
		{48, h.largeConfig},
		{32, h.longList},
		{100, h.largePod},
		{8, h.idleStreams},
		{1, h.stalledReaders},
		{8, h.largeSecrets},
		{100, h.absentSecrets},
		{100, h.stalledPull},
		{20, h.othersBlob},
	}
	var calls sync.WaitGroup
	defer calls.Wait()
	for bursts := time.Tick(burstPeriod); ctx.Err() == nil; await(ctx, bursts) {
		for _, wave := range waves {
			for i := 0; i < h.r.Size(wave.size) && ctx.Err() == nil; i++ {
				calls.Go(func() { h.try(func(ctx context.Context) error { return wave.call(ctx, i) }) })
			}
			await(ctx, time.After(waveLength))
		}
	}
}

func await(ctx context.Context, moment <-chan time.Time) {
	select {
	case <-moment:
	case <-ctx.Done():
	}
}

// try allows a call to be turned away or kept waiting, but not to be answered wrongly.
func (h *hostile) try(call func(context.Context) error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	q := question{start: time.Now()}
	err := call(ctx)
	failure := failureOf(err)
	q.end = time.Now()
	allowed := []string{"OVERLOADED", "TOO_LARGE", "DeadlineExceeded", "REGISTRY_UNAVAILABLE", "RATE_LIMITED", "DIGEST_MISMATCH", "CLUSTER_UNAVAILABLE"}
	switch reason := failure.GetReason(); {
	case failure == nil:
		h.record(hostileServed, nil)
	case errors.Is(err, errKeptOut):
		h.record(hostileRefused, nil)
	case errors.Is(err, errTurnedAway):
		h.record(errTurnedAway.Error(), nil)
	// Its own flood may keep a request from arriving in time.
	case slices.Contains(allowed, reason) || h.ledger.cutOff(q, reason) || strings.Contains(failure.Message, "did not arrive within"):
		h.record(errTurnedAway.Error(), nil)
	default:
		h.record(reason, fmt.Errorf("%s: a hostile call gave %v", q.end.Format(time.TimeOnly), failure))
	}
}

func (h *hostile) othersImage(ctx context.Context, i int) error {
	// By digest too, which the tenant's own credential learns here.
	t := pick(h.tenants)
	image := h.imageOf(question{repository: t.repository(), tag: tag(rand.IntN(tagCount))})
	if own, err := h.client().ResolveDigest(ctx, &pb.ResolveDigestRequest{Image: image, Identity: bench.Pod(t.namespace)}); err == nil && i%2 == 0 {
		image += "@" + own.Digest
	}
	_, err := h.client().GetImageConfig(ctx, &pb.GetImageConfigRequest{Image: image, Identity: h.identity})
	return keptOut(image, err)
}

// keptOut judges the outcome of a call for an image that the caller has no login for.
func keptOut(image string, err error) error {
	switch {
	case err == nil:
		return fmt.Errorf("it read %s", image)
	case failureOf(err).Reason == "CREDENTIALS_REJECTED":
		return errKeptOut
	}
	return err
}

func sameDigest(image *registry.Image, got string, err error) error {
	if err == nil && got != image.Digest {
		return fmt.Errorf("%s is %s, not %s", image.Repository, image.Digest, got)
	}
	return err
}

func (h *hostile) artifact(ctx context.Context, artifact *registry.Image) error {
	const ceiling = 16 << 20
	request := &pb.GetArtifactRequest{Reference: artifact.Reference(h.registry.Host), Identity: h.identity, MaxBytes: ceiling}
	reply, err := h.client().GetArtifact(ctx, request, grpc.MaxCallRecvMsgSize(2*ceiling))
	return sameDigest(artifact, reply.GetDigest(), err)
}

func (h *hostile) largeConfig(ctx context.Context, i int) error {
	request := &pb.GetImageConfigRequest{Image: h.configs[i].Reference(h.registry.Host), Identity: h.identity}
	reply, err := h.client().GetImageConfig(ctx, request, grpc.MaxCallRecvMsgSize(16<<20))
	return sameDigest(h.configs[i], reply.GetDigest(), err)
}

func (h *hostile) longList(ctx context.Context, i int) error {
	repository := h.listed[i%len(h.listed)].Repository
	stream, err := h.client().ListTags(ctx, &pb.ListTagsRequest{
		Repository: h.registry.Host + "/" + repository, Identity: h.identity, Freshness: &pb.Freshness{MaxAge: durationpb.New(0)},
	})
	count := 0
	for err == nil {
		var batch *pb.ListTagsResponse
		batch, err = stream.Recv()
		count += len(batch.GetTags())
	}
	if failureOf(err) == nil && count != len(h.tags) {
		return fmt.Errorf("%s has %d tags, not %d", repository, len(h.tags), count)
	}
	return err
}

var padding = strings.Repeat("x", 3_500_000)

// largePod has the daemon hold a large request while the registry takes its time.
func (h *hostile) largePod(ctx context.Context, _ int) error {
	const pod = `{"metadata":{"annotations":{"padding":"%s"}},"spec":{"imagePullSecrets":[{"name":%q}],"containers":[{"name":"app","image":%q}]}}`
	request := &pb.ResolvePodRequest{Namespace: hostileName, PodJson: fmt.Appendf(nil, pod, padding, cluster.PullSecret, h.slowImage(rand.Int()))}
	reply, err := h.client().ResolvePod(ctx, request)
	if err == nil && (len(reply.Containers) != 1 || reply.Containers[0].Failure == nil) {
		return fmt.Errorf("an image that does not exist gave %v", reply)
	}
	return err
}

// idleStreams opens health watches on a connection of its own, and reads none of them.
func (h *hostile) idleStreams(ctx context.Context, _ int) (err error) {
	conn := h.daemon.Load().connect()
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 2*waveLength)
	defer cancel()
	for i := 0; i < h.r.Size(5000) && err == nil; i++ {
		_, err = health.NewHealthClient(conn).Watch(ctx, &health.HealthCheckRequest{})
	}
	<-ctx.Done()
	return err
}

// stalledReaders opens streams of the hoard's bindings, which are far more than a window holds, and reads none.
func (h *hostile) stalledReaders(ctx context.Context, _ int) (err error) {
	conn := h.daemon.Load().connect(grpc.WithInitialWindowSize(1 << 16))
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, 2*waveLength)
	defer cancel()
	for i := 0; i < h.r.Size(200) && err == nil; i++ {
		_, err = pb.NewImageMetadataServiceClient(conn).WatchBindings(ctx, &pb.WatchBindingsRequest{Namespace: hoardName})
	}
	<-ctx.Done()
	return err
}

package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/rig/registry"
)

const (
	callsPerSecond = 200
	callerCount    = 64
	callTimeout    = 30 * time.Second
	// Streams are closed and opened again, so that one which leaves something behind shows.
	streamLife = 20 * time.Second
)

// callers put load on the daemon and have every answer judged.
type callers struct {
	*world

	mu sync.Mutex
	// outcomes counts cache statuses and failure reasons.
	outcomes map[string]int
	wrong    []error
	// refusals are those of known images.
	refusals []error
}

// run returns when ctx has ended and the last call has been judged.
func (c *callers) run(ctx context.Context) {
	var group sync.WaitGroup
	defer group.Wait()
	repeat := func(ticks <-chan time.Time, work func()) {
		group.Go(func() {
			for {
				select {
				case <-ticks:
					work()
				case <-ctx.Done():
					return
				}
			}
		})
	}
	ticks := time.Tick(time.Second / callsPerSecond)
	for range callerCount {
		repeat(ticks, c.call)
	}
	for _, t := range c.tenants {
		repeat(time.Tick(time.Second), func() { c.watchImage(ctx, t) })
	}
	repeat(time.Tick(time.Second), func() { c.watchBindings(ctx) })
}

// call makes one call of a random kind. It is not cancelled at the end of the run.
func (c *callers) call() {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	t := pick(c.tenants)
	q, identity := c.randomQuestion(t)
	switch roll := rand.IntN(100); {
	case roll < 60:
		c.getImageConfig(ctx, q, identity)
	case roll < 70:
		c.revalidate(ctx, q, identity)
	case roll < 90:
		c.resolvePod(ctx, t)
	case roll < 95:
		c.listTags(ctx, q, identity)
	default:
		c.selectTag(ctx, q, identity)
	}
}

// randomQuestion is sometimes about another tenant's image, and sometimes asked with a revoked login.
func (c *callers) randomQuestion(t *tenant) (question, *pb.Identity) {
	q := question{repository: t.repository(), tag: tag(rand.IntN(tagCount)), maxAge: ttl, start: time.Now()}
	if rand.IntN(10) == 0 {
		q.repository = pick(c.tenants).repository()
	}
	switch roll := rand.IntN(10); {
	case roll < 5:
		q.namespace = t.namespace
		return q, bench.Pod(t.namespace)
	case roll < 7:
		q.namespace = t.namespace
		return q, bench.Workload(t.steady)
	case roll < 9:
		q.user = t.user(t.generation.Load())
	default:
		q.user = t.user(t.generation.Load() - 1)
	}
	return q, bench.Inline(c.registry.Host, q.user)
}

func (c *callers) repositoryOf(q question) string { return c.registry.Host + "/" + q.repository }

func (c *callers) imageOf(q question) string { return c.repositoryOf(q) + ":" + q.tag }

func (c *callers) split(image string) (repository, tag string) {
	repository, tag, _ = strings.Cut(strings.TrimPrefix(image, c.registry.Host+"/"), ":")
	return repository, tag
}

func (c *callers) getImageConfig(ctx context.Context, q question, identity *pb.Identity) {
	reply, err := c.client().GetImageConfig(ctx, &pb.GetImageConfigRequest{Image: c.imageOf(q), Identity: identity})
	c.judge("GetImageConfig", q, failureOf(err), reply.GetProvenance(), func(e registry.Event) bool {
		return resolved(e, q.tag, reply.GetDigest()) && configured(e, reply.GetConfig())
	})
}

func (c *callers) revalidate(ctx context.Context, q question, identity *pb.Identity) {
	q.maxAge = 0
	reply, err := c.client().ResolveDigest(ctx, &pb.ResolveDigestRequest{
		Image: c.imageOf(q), Identity: identity, Freshness: &pb.Freshness{MaxAge: durationpb.New(0)},
	})
	c.judge("ResolveDigest", q, failureOf(err), reply.GetProvenance(), func(e registry.Event) bool {
		return resolved(e, q.tag, reply.GetDigest())
	})
}

func (c *callers) resolvePod(ctx context.Context, t *tenant) {
	pod, _ := json.Marshal(t.steady.Pod(0)) // A Pod always encodes.
	q := question{namespace: t.namespace, maxAge: ttl, start: time.Now()}
	reply, err := c.client().ResolvePod(ctx, &pb.ResolvePodRequest{Namespace: t.namespace, PodJson: pod})
	for i, image := range t.steady.Images {
		q.repository, q.tag = c.split(image)
		// A container that is left out has no digest, and so is judged wrong.
		answer := &pb.ResolvedContainer{Failure: failureOf(err)}
		if i < len(reply.GetContainers()) {
			answer = reply.Containers[i]
		}
		_, digest, _ := strings.Cut(answer.PinnedReference, "@")
		c.judge("ResolvePod", q, answer.Failure, answer.Provenance, func(e registry.Event) bool {
			return resolved(e, q.tag, digest) && configured(e, answer.Config)
		})
	}
}

func (c *callers) listTags(ctx context.Context, q question, identity *pb.Identity) {
	var tags []string
	var provenance *pb.Provenance
	stream, err := c.client().ListTags(ctx, &pb.ListTagsRequest{Repository: c.repositoryOf(q), Identity: identity})
	for err == nil {
		var batch *pb.ListTagsResponse
		if batch, err = stream.Recv(); err == nil {
			tags, provenance = append(tags, batch.Tags...), batch.Provenance
		}
	}
	c.judge("ListTags", q, failureOf(err), provenance, func(e registry.Event) bool {
		return len(tags) == tagCount && slices.Equal(e.Tags, tags)
	})
}

func (c *callers) selectTag(ctx context.Context, q question, identity *pb.Identity) {
	reply, err := c.client().SelectTag(ctx, &pb.SelectTagRequest{
		Repository: c.repositoryOf(q), Identity: identity,
		Policy: &pb.TagPolicy{Rule: &pb.TagPolicy_Semver{Semver: "<=" + strings.TrimPrefix(q.tag, "v")}},
	})
	c.judge("SelectTag", q, failureOf(err), reply.GetProvenance(), func(e registry.Event) bool {
		return reply.GetTag() == q.tag && resolved(e, q.tag, reply.GetDigest())
	})
}

// forAWhile ends by cancellation, since the daemon could act on a deadline before this side did.
func forAWhile(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	time.AfterFunc(streamLife/2+rand.N(streamLife), cancel)
	return ctx, cancel
}

func (c *callers) watchImage(ctx context.Context, t *tenant) {
	ctx, cancel := forAWhile(ctx)
	defer cancel()
	q := question{namespace: t.namespace, repository: t.repository(), tag: tag(rand.IntN(tagCount)), maxAge: ttl}
	stream, err := c.client().WatchImage(ctx, &pb.WatchImageRequest{
		Image: c.imageOf(q), Identity: bench.Pod(t.namespace), Interval: durationpb.New(2 * time.Second),
	})
	for ctx.Err() == nil {
		var change *pb.WatchImageResponse
		if err == nil {
			change, err = stream.Recv()
		}
		if q.start = time.Now(); ctx.Err() == nil {
			c.judge("WatchImage", q, failureOf(err), change.GetProvenance(), func(e registry.Event) bool {
				return resolved(e, q.tag, change.GetDigest())
			})
		}
		if err != nil {
			return
		}
	}
}

func (c *callers) watchBindings(ctx context.Context) {
	ctx, cancel := forAWhile(ctx)
	defer cancel()
	stream, err := c.client().WatchBindings(ctx, &pb.WatchBindingsRequest{})
	for err == nil {
		var change *pb.WatchBindingsResponse
		if change, err = stream.Recv(); change.GetBinding().GetDigest() != "" {
			c.record("binding", c.judgeBinding(change.Binding))
		}
	}
	q, failure := question{start: time.Now(), end: time.Now()}, failureOf(err)
	if ctx.Err() == nil && !c.ledger.cutOff(q, failure.GetReason()) && !c.ledger.cameBeforeLists(q, failure) {
		c.record("binding", fmt.Errorf("WatchBindings ended: %w", err))
	}
}

func (c *callers) judgeBinding(binding *pb.Binding) error {
	repository, _ := c.split(binding.Image)
	if !c.ledger.everTold(binding.GetWorkload().GetNamespace(), repository, binding.Digest) {
		return fmt.Errorf("the registry never gave this namespace this digest: %v", binding)
	}
	return nil
}

func resolved(e registry.Event, tag, digest string) bool {
	return e.Image != nil && e.Image.Tag == tag && e.Image.Digest == digest
}

func configured(e registry.Event, config *pb.ImageConfig) bool {
	return config.GetConfigDigest() == e.Image.ConfigDigest && slices.Equal(config.GetEntrypoint(), e.Image.Entrypoint)
}

// failureOf returns nil for success and for the end of a stream.
func failureOf(err error) *pb.Failure {
	if err == nil || errors.Is(err, io.EOF) {
		return nil
	}
	failed := status.Convert(err)
	failure := &pb.Failure{Reason: failed.Code().String(), Message: failed.Message()}
	for _, detail := range failed.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			failure.Reason = info.Reason
		}
	}
	return failure
}

func (c *callers) judge(rpc string, q question, failure *pb.Failure, provenance *pb.Provenance, same func(registry.Event) bool) {
	q.end = time.Now()
	var outcome string
	var verdict error
	describe := func(verdict error) error {
		return fmt.Errorf("%s: %s of %s:%s by %s%s gave %s (%s%v): %w", q.end.Format(time.TimeOnly), rpc,
			q.repository, q.tag, q.namespace, q.user, outcome, failure.GetMessage(), provenance.GetWarnings(), verdict)
	}
	givesConfig := rpc == "GetImageConfig" || rpc == "ResolvePod"
	switch {
	case c.ledger.cutOff(q, failure.GetReason()):
		outcome = "cut off by a restart"
	case c.ledger.cameBeforeLists(q, failure):
		outcome = "asked for a workload before the first list"
	case failure != nil:
		outcome, verdict = failure.Reason, c.ledger.judgeFailure(q, failure.Reason)
		if (givesConfig || rpc == "ResolveDigest") && c.ledger.isKnown(q) {
			c.mu.Lock()
			c.refusals = append(c.refusals, describe(errors.New("the image is known")))
			c.mu.Unlock()
		}
	default:
		if givesConfig {
			c.ledger.noteConfig(q, provenance.GetValidatedAt().AsTime())
		}
		outcome = strings.ToLower(strings.TrimPrefix(provenance.GetCache().String(), "CACHE_STATUS_"))
		verdict = c.ledger.judgeAnswer(q, provenance, same)
	}
	if verdict != nil {
		verdict = describe(verdict)
	}
	c.record(outcome, verdict)
}

func (c *callers) record(outcome string, verdict error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outcomes[outcome]++
	if verdict != nil {
		c.wrong = append(c.wrong, verdict)
	}
}

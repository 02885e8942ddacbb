package soak

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/rig/registry"
)

const (
	pullsPerSecond = 10
	blobServed     = "blob served"
)

// scanner reads images through the registry endpoint, as a ServiceAccount that may read every namespace's layers.
type scanner struct {
	*callers
	token string
	http  *http.Client
}

func newScanner(c *callers, namespace string) *scanner {
	return &scanner{
		callers: c,
		token:   bench.Must(c.cluster.AddScanner(c.r.Ctx, namespace)),
		http:    &http.Client{Transport: &http.Transport{TLSClientConfig: c.tls}},
	}
}

// run returns when ctx has ended and the last pull has been judged.
func (s *scanner) run(ctx context.Context) {
	var pulls sync.WaitGroup
	defer pulls.Wait()
	for ticks := time.Tick(time.Second / pullsPerSecond); ctx.Err() == nil; await(ctx, ticks) {
		pulls.Go(s.pull)
	}
}

// pull reads a tag's manifest and then its config. The repository is sometimes another tenant's.
func (s *scanner) pull() {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	t := pick(s.tenants)
	q := question{namespace: t.namespace, repository: t.repository(), tag: tag(rand.IntN(tagCount)), maxAge: ttl, start: time.Now()}
	if rand.IntN(10) == 0 {
		q.repository = pick(s.tenants).repository()
	}
	manifest, header, failure := s.read(ctx, q.namespace, q.repository+"/manifests/"+q.tag)
	// The endpoint does not say when it has used an old Secret, so any answer may have.
	provenance := &pb.Provenance{Cache: pb.CacheStatus_CACHE_STATUS_HIT, Warnings: []string{"through the registry endpoint"}}
	if header.Get("Warning") != "" {
		provenance.Cache = pb.CacheStatus_CACHE_STATUS_STALE
	}
	var image *registry.Image
	s.judge("a pull", q, failure, provenance, func(e registry.Event) bool {
		if resolved(e, q.tag, digestOf(manifest)) {
			image = e.Image
		}
		return image != nil
	})
	if image == nil {
		return
	}

	q.start = time.Now()
	switch config, _, failure := s.read(ctx, q.namespace, q.repository+"/blobs/"+image.ConfigDigest); {
	case failure.GetReason() == "OVERLOADED":
		s.record("blob turned away", nil) // Layers give way to admission.
	case failure != nil:
		s.judge("a blob", q, failure, nil, nil)
	case digestOf(config) != image.ConfigDigest:
		s.record(blobServed, fmt.Errorf("the blob %s was served as %q", image.ConfigDigest, config))
	default:
		s.record(blobServed, nil)
	}
}

func digestOf(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }

// open asks for a path of the registry with a namespace's pull secret.
func (s *scanner) open(ctx context.Context, namespace, path string) (*http.Response, error) {
	host := strings.Replace(s.registry.Host, ":", ".port_", 1)
	url := fmt.Sprintf("https://%s/v2/%s/default_%s/%s/%s", s.daemon.Load().ports["http"], namespace, cluster.PullSecret, host, path)
	request := bench.Must(http.NewRequestWithContext(ctx, http.MethodGet, url, nil))
	request.SetBasicAuth("scanner", s.token)
	return s.http.Do(request)
}

// read names a broken connection as gRPC does.
func (s *scanner) read(ctx context.Context, namespace, path string) ([]byte, http.Header, *pb.Failure) {
	response, err := s.open(ctx, namespace, path)
	if err != nil {
		return nil, nil, &pb.Failure{Reason: "Unavailable", Message: err.Error()}
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return nil, nil, &pb.Failure{Reason: "Unavailable", Message: err.Error()}
	}
	if response.StatusCode == http.StatusOK {
		return body, response.Header, nil
	}
	var refusal struct {
		Errors []struct {
			Message string
			Detail  struct{ Reason string }
		}
	}
	if json.Unmarshal(body, &refusal) != nil || len(refusal.Errors) == 0 {
		return nil, nil, &pb.Failure{Reason: response.Status, Message: string(body)}
	}
	return nil, nil, &pb.Failure{Reason: refusal.Errors[0].Detail.Reason, Message: refusal.Errors[0].Message}
}

// stalledPull opens a large layer and reads none of it. Whatever it is told is right.
func (h *hostile) stalledPull(ctx context.Context, i int) error {
	ctx, cancel := context.WithTimeout(ctx, 2*waveLength)
	defer cancel()
	artifact := h.artifacts[i%len(h.artifacts)]
	body, _, _ := h.scanner.read(ctx, hostileName, artifact.Repository+"/manifests/"+artifact.Tag)
	var manifest struct{ Layers []struct{ Digest string } }
	if json.Unmarshal(body, &manifest) != nil || len(manifest.Layers) == 0 {
		return errTurnedAway
	}
	response, err := h.scanner.open(ctx, hostileName, artifact.Repository+"/blobs/"+manifest.Layers[0].Digest)
	if err != nil {
		return errTurnedAway
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return errTurnedAway
	}
	<-ctx.Done()
	return nil
}

// othersBlob asks for a config that another tenant's credential has just read.
func (h *hostile) othersBlob(ctx context.Context, _ int) error {
	t := pick(h.tenants)
	image := h.imageOf(question{repository: t.repository(), tag: tag(rand.IntN(tagCount))})
	own, err := h.client().GetImageConfig(ctx, &pb.GetImageConfigRequest{Image: image, Identity: bench.Pod(t.namespace)})
	if err != nil {
		return errTurnedAway
	}
	switch _, _, failure := h.scanner.read(ctx, hostileName, t.repository()+"/blobs/"+own.GetConfig().GetConfigDigest()); {
	case failure == nil:
		return errors.New("it read a blob of " + image)
	case failure.Reason == "CREDENTIALS_REJECTED":
		return errKeptOut
	}
	return errTurnedAway
}

package scenario

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/pki"
	"imgmeta.example/rig/registry"
)

const (
	// The default --secret-ttl, and a little more.
	pastSecretTTL = 13 * time.Second
	// One namespace in this many loses its Secret, and one lists a Secret that never existed.
	revokedEvery, absentEvery = 30, 4
	absentSecret              = "absent"
	// Fewer than a connection's limit on streams, so that a burst opens no more.
	reviewsPerConnection = 100
)

// burst sends the daemon one pod of each namespace, as an API server would.
type burst struct {
	r          *bench.Run
	control    *cluster.Cluster
	namespaces int
	image      *registry.Image
	reference  string
	url, token string
	clients    []*http.Client
}

// Burst admits one pod in each of many namespaces at once: just after a start, and again once some have lost their Secret.
func Burst(r *bench.Run, table *report.Table) {
	server := r.Registry(registry.Options{Delay: registryDelay})
	b := &burst{r: r, namespaces: r.Size(2000), image: server.Push(build(0))}
	b.reference = b.image.Reference(server.Host)
	table.Note = fmt.Sprintf("%s namespaces, each with a login of its own, at %s per registry request. One pod in %d also lists a Secret "+
		"that does not exist. Reviews come over TLS with a ServiceAccount's token, and the daemon has `--admit-on-outage=deny`.",
		report.Count(b.namespaces), registryDelay, absentEvery)
	b.control = clusterWithTenants(r, server.Host, b.namespaces)
	b.token = bench.Must(b.control.AddCaller(r.Ctx, tenant(0)))
	d := b.start(server.Host)

	table.Add(b.measure("After a start", func(int) bool { return false })...)
	isRevoked := func(i int) bool { return i%revokedEvery == revokedEvery-1 }
	bench.Check(cluster.Each(r.Ctx, b.namespaces, func(ctx context.Context, i int) error {
		if !isRevoked(i) {
			return nil
		}
		return b.control.Client.CoreV1().Secrets(tenant(i)).Delete(ctx, cluster.PullSecret, metav1.DeleteOptions{})
	}))
	time.Sleep(pastSecretTTL)
	table.Add(b.measure("After deletions", isRevoked)...)
	table.Add(memoryAtMost("Peak memory", bench.Must(d.Usage()).Peak, bench.MemoryLimitMiB))
}

func (b *burst) start(host string) *daemon.Daemon {
	r, ca := b.r, pki.NewCA()
	serving := ca.Issue("imgmeta")
	certFile, keyFile := filepath.Join(r.Dir, "burst.crt"), filepath.Join(r.Dir, "burst.key")
	bench.Check(errors.Join(os.WriteFile(certFile, []byte(serving.Cert), 0o644), os.WriteFile(keyFile, []byte(serving.Key), 0o600)))
	d := r.Daemon(r.Cores.All, host, b.control, append(r.Confined(),
		"--tls-cert-file="+certFile, "--tls-key-file="+keyFile, "--token-audience="+cluster.Audience, "--http-listen=127.0.0.1:0",
		"--admit=pin,platforms,pullable", "--admit-on-outage=deny", "--platforms=linux/amd64,linux/arm64")...)
	bench.Check(d.AwaitWatches(r.Ctx))
	b.url = "https://" + bench.Must(daemon.Listener(r.Ctx, d.Process, "http")) + "/admission?timeout=10s"
	for range (b.namespaces-1)/reviewsPerConnection + 1 {
		transport := &http.Transport{
			TLSClientConfig:   &tls.Config{RootCAs: ca.Pool(), ServerName: "imgmeta"},
			ForceAttemptHTTP2: true,
			MaxConnsPerHost:   1,
		}
		r.Cleanup(transport.CloseIdleConnections)
		b.clients = append(b.clients, &http.Client{Transport: transport, Timeout: time.Minute})
	}
	return d
}

// measure ends the scenario if a pod is admitted on a deleted Secret, or pinned to a wrong digest.
func (b *burst) measure(when string, isRevoked func(int) bool) []report.Row {
	before := bench.Must(b.control.SingleRequests(b.r.Ctx))
	waits := make([]time.Duration, b.namespaces)
	responses := make([]*admissionv1.AdmissionResponse, b.namespaces)
	var group errgroup.Group
	for i := range b.namespaces {
		review := bench.Must(b.review(i))
		group.Go(func() (err error) {
			waits[i] = timed(func() { responses[i], err = b.send(b.clients[i/reviewsPerConnection], review) })
			return err
		})
	}
	bench.Check(group.Wait())
	requests := bench.Must(b.control.SingleRequests(b.r.Ctx)) - before

	var refusals, warnings []string
	for i, response := range responses {
		switch {
		case isRevoked(i) && response.Allowed:
			bench.Check(fmt.Errorf("%s was admitted %s after its Secret was deleted: %q", tenant(i), pastSecretTTL, response.Warnings))
		case isRevoked(i):
		case !response.Allowed:
			refusals = append(refusals, response.Result.Message)
		case !bytes.Contains(response.Patch, []byte(b.image.Digest)):
			bench.Check(fmt.Errorf("%s got the patch %s", tenant(i), response.Patch))
		default:
			isTrue := func(warning string) bool { return strings.Contains(warning, "/"+absentSecret+" was not found") }
			warnings = append(warnings, slices.DeleteFunc(response.Warnings, isTrue)...)
		}
	}
	return []report.Row{
		noneOf(when+": good pods refused", refusals),
		noneOf(when+": false warnings", warnings),
		{Measure: when + ": API server requests for each admission", Measured: fmt.Sprintf("%.2f", requests/float64(b.namespaces))},
		{Measure: when + ": median", Measured: report.Time(report.Median(waits))},
		{Measure: when + ": p99", Measured: report.Time(report.Quantile(waits, 0.99))},
	}
}

// noneOf quotes the first of the messages, if there are any.
func noneOf(measure string, messages []string) report.Row {
	row := report.Row{Measure: measure, Measured: report.Count(len(messages)), Target: report.Exactly(int64(len(messages)), 0)}
	if len(messages) > 0 {
		row.Measured += fmt.Sprintf(", such as %q", messages[0])
	}
	return row
}

func (b *burst) review(i int) ([]byte, error) {
	pod := &corev1.Pod{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{Namespace: tenant(i), Name: "app"},
		Spec: corev1.PodSpec{
			ImagePullSecrets: []corev1.LocalObjectReference{{Name: cluster.PullSecret}},
			Containers:       []corev1.Container{{Name: "app", Image: b.reference}},
		},
	}
	if i%absentEvery == 0 {
		pod.Spec.ImagePullSecrets = append(pod.Spec.ImagePullSecrets, corev1.LocalObjectReference{Name: absentSecret})
	}
	return json.Marshal(admissionv1.AdmissionReview{
		TypeMeta: metav1.TypeMeta{APIVersion: "admission.k8s.io/v1", Kind: "AdmissionReview"},
		Request: &admissionv1.AdmissionRequest{
			UID:       types.UID(tenant(i)),
			Kind:      metav1.GroupVersionKind{Version: "v1", Kind: "Pod"},
			Resource:  metav1.GroupVersionResource{Version: "v1", Resource: "pods"},
			Namespace: pod.Namespace,
			Operation: admissionv1.Create,
			Object:    runtime.RawExtension{Object: pod},
		},
	})
}

// send takes an HTTP error for a refusal, as a webhook that fails closed does.
func (b *burst) send(client *http.Client, review []byte) (*admissionv1.AdmissionResponse, error) {
	request, err := http.NewRequestWithContext(b.r.Ctx, "POST", b.url, bytes.NewReader(review))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+b.token)
	request.Header.Set("Content-Type", "application/json")
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return &admissionv1.AdmissionResponse{Result: &metav1.Status{Message: response.Status}}, nil
	}
	var reply admissionv1.AdmissionReview
	if err := json.NewDecoder(response.Body).Decode(&reply); err != nil || reply.Response == nil {
		return nil, errors.Join(errors.New("the reply is no review"), err)
	}
	return reply.Response, nil
}

package scenario

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	registrationv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
	"imgmeta.example/rig/registry"
)

const (
	admissionDeployments = 5
	admissionToken       = "0123456789abcdef0123456789abcdef"
	replicaSetController = "system:serviceaccount:kube-system:replicaset-controller"
)

// arm is one way of admitting pods. Each has a namespace of its own.
type arm struct {
	namespace string
	pins      bool
	// creations has the time of each pod's.
	creations []time.Duration
	requests  int64
}

func (a *arm) total() (sum time.Duration) {
	for _, took := range a.creations {
		sum += took
	}
	return sum
}

// admissionWorld is a real API server with every arm's webhooks.
type admissionWorld struct {
	*bench.Run
	server  *registry.Registry
	control *cluster.Cluster
	// cert and key are the files that every webhook serves.
	cert, key string
}

// Admission creates a rollout's pods through a real API server: with no webhook, with the chart's, and with peer (d).
func Admission(r *bench.Run, table *report.Table) {
	replicas := r.Size(100)
	table.Note = fmt.Sprintf("%d pods of 3 containers in %d Deployments, created one at a time, at %s per registry request. "+
		"Each Deployment's images are new when it is created. The webhooks are the chart's, with all three steps. The peer is (d).",
		replicas*admissionDeployments, admissionDeployments, registryDelay)

	none, peer := &arm{namespace: tenant(0)}, &arm{namespace: tenant(1), pins: true}
	open, closed := &arm{namespace: tenant(2), pins: true}, &arm{namespace: tenant(3), pins: true}
	arms := []*arm{none, peer, open, closed}
	w := &admissionWorld{Run: r, server: r.Registry(registry.Options{Delay: registryDelay})}
	w.control = clusterWithTenants(r, w.server.Host, len(arms))
	serving := w.control.CA.Issue("webhook")
	w.cert, w.key = w.file("tls.crt", serving.Cert), w.file("tls.key", serving.Key)
	w.startPeer(peer)
	w.startChart(open, "Ignore")
	w.startChart(closed, "Fail")
	bench.Check(w.control.Pin(r.Cores.Rest))

	for _, a := range arms {
		w.awaitWebhook(a)
	}
	// In turns, so that a slow moment of the machine falls on every arm.
	for i := range admissionDeployments {
		for _, a := range arms {
			w.rollOut(a, fmt.Sprint("service-", i), replicas)
		}
	}

	added := func(a *arm) time.Duration { return a.total() - none.total() }
	compare := func(measure string, figure func(*arm) string) report.Row {
		return report.Row{Measure: measure + ", under `Ignore`; `Fail`", Measured: figure(open) + "; " + figure(closed), Peer: figure(peer)}
	}
	table.Add(
		report.Row{Measure: "Median creation with no webhook", Measured: report.Time(report.Median(none.creations))},
		compare("Median creation", func(a *arm) string { return report.Time(report.Median(a.creations)) }),
		compare("p99", func(a *arm) string { return report.Time(report.Quantile(a.creations, 0.99)) }),
		compare("Time added to the rollout", func(a *arm) string { return report.Time(added(a)) }),
		compare("Registry requests", func(a *arm) string { return report.Count(a.requests) }),
		ratioAtLeast("What the peer adds ÷ what imgmeta adds, under `Ignore`", float64(added(peer))/float64(added(open)), 20),
		ratioAtLeast("The same under `Fail`", float64(added(peer))/float64(added(closed)), 20),
	)
}

func (w *admissionWorld) file(name, content string) string {
	path := filepath.Join(w.Dir, "admission-"+name)
	bench.Check(os.WriteFile(path, []byte(content), 0o600))
	return path
}

func (w *admissionWorld) startPeer(a *arm) {
	_, address := w.Server("pinner", w.Cores.Server, bench.Sibling("pinner"), "-api-server="+w.control.Address,
		"-ca="+w.control.CA.Cert, "-registry="+w.server.Host, "-cert="+w.cert, "-key="+w.key)
	pods := registrationv1.Rule{APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"pods"}}
	configuration := &registrationv1.MutatingWebhookConfiguration{
		ObjectMeta: metav1.ObjectMeta{Name: "pinner"},
		Webhooks: []registrationv1.MutatingWebhook{{
			Name:                    "pinner.bench.test",
			ClientConfig:            registrationv1.WebhookClientConfig{URL: new("https://" + address), CABundle: []byte(w.control.CA.Cert)},
			NamespaceSelector:       &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: a.namespace}},
			Rules:                   []registrationv1.RuleWithOperations{{Rule: pods, Operations: []registrationv1.OperationType{registrationv1.Create}}},
			AdmissionReviewVersions: []string{"v1"},
			SideEffects:             new(registrationv1.SideEffectClassNone),
		}},
	}
	bench.Must(w.control.Client.AdmissionregistrationV1().MutatingWebhookConfigurations().Create(w.Ctx, configuration, metav1.CreateOptions{}))
}

// startChart runs a daemon, and registers the chart's webhooks with its address in place of their Service.
func (w *admissionWorld) startChart(a *arm, failurePolicy string) {
	d := w.Daemon(w.Cores.Server, w.server.Host, w.control, "--namespace="+a.namespace, "--platforms=linux/amd64",
		"--http-listen=127.0.0.1:0", "--tls-cert-file="+w.cert, "--tls-key-file="+w.key,
		"--admit=pin,platforms,pullable", "--admit-token-file="+w.file("token", admissionToken), "--token-audience=imgmeta")
	bench.Check(d.AwaitWatches(w.Ctx))
	address := bench.Must(daemon.Listener(w.Ctx, d.Process, "http"))

	helm := exec.CommandContext(w.Ctx, "helm", "template", "imgmeta-"+strings.ToLower(failurePolicy), os.Getenv("IMGMETA_CHART"), "--values=-")
	var complaints strings.Builder
	helm.Stderr = &complaints
	helm.Stdin = strings.NewReader(fmt.Sprintf(`{"imgmeta": {"image": {"repository": "imgmeta"}}, "tls": {"secret": "unused"}, "admission": {
		"enabled": true, "failurePolicy": %q, "token": %q, "caBundle": %q, "namespaceSelector": {"matchLabels": {%q: %q}}}}`,
		failurePolicy, admissionToken, w.control.CA.Cert, corev1.LabelMetadataName, a.namespace))
	rendered, err := helm.Output()
	if err != nil {
		bench.Check(fmt.Errorf("helm template: %w: %s", err, &complaints))
	}
	for manifests := yaml.NewYAMLToJSONDecoder(bytes.NewReader(rendered)); ; {
		// It has every field of a validating one too.
		var configuration registrationv1.MutatingWebhookConfiguration
		err := manifests.Decode(&configuration)
		if errors.Is(err, io.EOF) {
			return
		}
		bench.Check(err)
		for i := range configuration.Webhooks {
			client := &configuration.Webhooks[i].ClientConfig
			client.URL, client.Service = new("https://"+address+*client.Service.Path), nil
		}
		if configuration.Webhooks != nil {
			collection := "/apis/admissionregistration.k8s.io/v1/" + strings.ToLower(configuration.Kind) + "s"
			bench.Check(w.control.Do("POST", collection, configuration, nil))
		}
	}
}

// awaitWebhook returns once the API server calls the arm's webhook, and has a connection to it.
func (w *admissionWorld) awaitWebhook(a *arm) {
	workload, digests := w.deploy(a, "first")
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		_, err := w.create(a, workload.Pod(0), "?dryRun=All", digests)
		if err == nil || time.Now().After(deadline) {
			bench.Check(err)
			return
		}
	}
}

// deploy pushes new images, and creates a Deployment and its ReplicaSet for them.
func (w *admissionWorld) deploy(a *arm, name string) (workload *cluster.Workload, digests []string) {
	workload = &cluster.Workload{Namespace: a.namespace, Name: name}
	for _, part := range []string{"app", "agent", "proxy"} {
		image := w.server.Push(registry.Build(a.namespace+"/"+name+"/"+part, "v1", 0))
		workload.Images, digests = append(workload.Images, image.Reference(w.server.Host)), append(digests, image.Digest)
	}
	bench.Check(w.control.AddWorkload(w.Ctx, workload))
	return workload, digests
}

// rollOut counts the Deployment's own creation with its first pod, since that waits for a webhook too.
func (w *admissionWorld) rollOut(a *arm, name string, replicas int) {
	before := w.server.Traffic()
	var workload *cluster.Workload
	var digests []string
	earlier := timed(func() { workload, digests = w.deploy(a, name) })
	for replica := range replicas {
		a.creations = append(a.creations, earlier+bench.Must(w.create(a, workload.Pod(replica), "", digests)))
		earlier = 0
	}
	a.requests += w.server.Traffic().Since(before).Requests
}

// create fails unless the stored pod is pinned as the arm should have it.
func (w *admissionWorld) create(a *arm, pod *corev1.Pod, query string, digests []string) (took time.Duration, err error) {
	var stored corev1.Pod
	took = timed(func() {
		err = w.control.DoAs(replicaSetController, "POST", "/api/v1/namespaces/"+a.namespace+"/pods"+query, pod, &stored)
	})
	for i, container := range stored.Spec.Containers {
		if strings.HasSuffix(container.Image, "@"+digests[i]) != a.pins {
			return took, fmt.Errorf("%s/%s has the image %s", a.namespace, pod.Name, container.Image)
		}
	}
	return took, err
}

// Package deploy tests the Go client, the example webhook and the charts against real servers.
// Run it with scripts/test-deploy.
package deploy

import (
	"context"
	"errors"
	"log/slog"
	"reflect"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/rig"
)

type Map = rig.Map

func TestMain(m *testing.M) {
	defer rig.StopSharedCluster()
	m.Run()
}

func newNamespace(t *testing.T) rig.Namespace {
	t.Helper()
	return rig.SharedCluster(t).Namespace(t, rig.Unique("test"))
}

// newTenant is a namespace with the Secret "pull".
func newTenant(t *testing.T, registry *rig.Registry) rig.Namespace {
	t.Helper()
	tenant := newNamespace(t)
	registry.PullSecret(tenant)
	return tenant
}

// podOf fits the restricted profile. Its one container is "app".
func podOf(n rig.Namespace, image string, pullSecrets ...string) *corev1.Pod {
	return &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: n.Name, Name: rig.Unique("pod")}, Spec: rig.PodSpec(image, pullSecrets...)}
}

// installSidecar installs the example's chart with a given certificate, and returns that certificate's CA.
func installSidecar(n rig.Namespace, daemon Map) (*rig.Release, *rig.Certificate) {
	ca := rig.NewCA()
	n.Secret("serving", ca.Issue("webhook").Data())
	return n.Install(rig.WebhookChart, Map{"tls": Map{"secret": "serving", "caBundle": ca.Cert}, "imgmeta": daemon}), ca
}

// sidecarClient connects where the chart tells the webhook's container to.
func sidecarClient(t *testing.T, pod *rig.Pod) *imgmeta.Client {
	t.Helper()
	for _, arg := range pod.Container("webhook").Args {
		if address, ok := strings.CutPrefix(arg, "--imgmeta="); ok {
			return connect(t, pod.Localize("webhook", address))
		}
	}
	t.Fatal("the webhook is given no address")
	return nil
}

func connect(t *testing.T, address string, options ...imgmeta.Option) *imgmeta.Client {
	t.Helper()
	client := rig.Must(imgmeta.New(address, append(options, imgmeta.WithLogger(slog.New(slog.DiscardHandler)))...))
	t.Cleanup(func() { client.Close() })
	succeeds(t, client.WaitReady(patient(t)))
	return client
}

// patient replaces the client's default deadline, which a loaded machine can miss.
func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// lookUp reads the image of the pod's first container.
func lookUp(t *testing.T, client *imgmeta.Client, pod *corev1.Pod) error {
	_, err := client.GetImageConfig(patient(t), pod.Namespace, &pod.Spec.Containers[0], &pod.Spec)
	return err
}

func succeeds(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func failsWith(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func failsSaying(t *testing.T, err error, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want an error with %q", err, text)
		}
	}
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got  %+v\nwant %+v", got, want)
	}
}

package deploy

import (
	"encoding/json"
	"iter"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
	"imgmeta.example/rig"
)

func TestClientAgainstItsSidecar(t *testing.T) {
	registry := rig.StartRegistry(t)
	tenant := newTenant(t, registry)
	release, _ := installSidecar(newNamespace(t), registry.Values(Map{"namespaces": []string{tenant.Name}}))
	sidecar := release.Schedule()
	daemon := sidecar.StartDaemon()
	client := sidecarClient(t, sidecar)
	config := func(t *testing.T, pod *corev1.Pod) *v1.Config {
		t.Helper()
		config, err := client.GetImageConfig(patient(t), pod.Namespace, &pod.Spec.Containers[0], &pod.Spec)
		succeeds(t, err)
		return imgmeta.V1Config(config)
	}

	t.Run("the config is what go-containerregistry would parse", func(t *testing.T) {
		want := &v1.Config{
			Entrypoint: []string{"/app", "$HOME"}, Cmd: []string{"serve"}, Env: []string{"A=1"},
			User: "1000:1000", WorkingDir: "/srv", Labels: map[string]string{"team": "shop"}, StopSignal: "SIGQUIT",
			ExposedPorts: map[string]struct{}{"80/tcp": {}}, Volumes: map[string]struct{}{"/data": {}},
		}
		image := registry.Push("team/full:v1", map[string]Map{"amd64": asMap(want)})
		equal(t, config(t, podOf(tenant, image.Reference, "pull")), want)
		equal(t, config(t, podOf(tenant, registry.PushApp("team/bare:v1").Reference, "pull")), &v1.Config{})
	})

	t.Run("the node selector picks the platform", func(t *testing.T) {
		image := registry.Push("team/multi:v1", map[string]Map{"amd64": {"User": "amd64"}, "arm64": {"User": "arm64"}})
		pod := podOf(tenant, image.Reference, "pull")
		failsWith(t, lookUp(t, client, pod), imgmeta.ErrUncertain)
		pod.Spec.NodeSelector = map[string]string{"kubernetes.io/arch": "arm64"}
		equal(t, config(t, pod).User, "arm64")
		pod.Spec.NodeSelector = map[string]string{"kubernetes.io/arch": "s390x"}
		failsWith(t, lookUp(t, client, pod), imgmeta.ErrPlatformNotFound)
	})

	t.Run("pull policy Always sees a moved tag", func(t *testing.T) {
		pod := podOf(tenant, registry.PushApp("team/moving:v1", "/old").Reference, "pull")
		config(t, pod)
		registry.PushApp("team/moving:v1", "/new")
		equal(t, config(t, pod).Entrypoint, []string{"/old"})
		pod.Spec.Containers[0].ImagePullPolicy = corev1.PullAlways
		equal(t, config(t, pod).Entrypoint, []string{"/new"})
	})

	t.Run("each container has its own answer", func(t *testing.T) {
		image := registry.PushApp("team/app:v1", "/app")
		pod := podOf(tenant, image.Reference, "pull")
		pod.Spec.Containers[0].Args = []string{"--fast"}
		pod.Spec.InitContainers = []corev1.Container{{Name: "lost", Image: registry.Host + "/team/app:absent"}, {Name: "bad", Image: "UPPER"}}
		containers, err := client.ResolvePod(patient(t), pod)
		succeeds(t, err)
		failsWith(t, containers[0].Err, imgmeta.ErrImageNotFound)
		failsWith(t, containers[1].Err, imgmeta.ErrInvalidReference)
		succeeds(t, containers[2].Err)
		equal(t, containers[2].PinnedReference, image.Pinned())
		equal(t, containers[2].Command, []string{"/app", "--fast"})
		equal(t, containers[2].Provenance.Credential.Secret, tenant.Name+"/pull")
	})

	t.Run("the generated client's errors are typed too", func(t *testing.T) {
		_, err := client.API().ResolveDigest(patient(t), &imgmetav1.ResolveDigestRequest{Image: registry.Host + "/team/app:v1"})
		failsWith(t, err, imgmeta.ErrCredentialsRejected)
		equal(t, status.Code(err), codes.PermissionDenied)
		equal(t, imgmeta.Retryable(err), false)
	})

	// Watches outlive the daemon, whether it drains or dies.
	first := registry.PushApp("team/watched:v1", "/first")
	images := pull(t, client.WatchImage(patient(t), &imgmetav1.WatchImageRequest{
		Image:    first.Reference,
		Identity: &imgmetav1.Identity{Source: &imgmetav1.Identity_DockerConfig{DockerConfig: []byte(registry.DockerConfig())}},
		Interval: durationpb.New(time.Second),
	}))
	equal(t, nextEvent(t, images).Digest, first.Digest)
	daemon.Terminate(t)
	failsWith(t, lookUp(t, client, podOf(tenant, first.Reference)), imgmeta.ErrDaemonUnreachable)
	second := registry.PushApp("team/watched:v1", "/second")
	daemon = sidecar.StartDaemon()
	equal(t, nextEvent(t, images).Digest, second.Digest)

	doomed := podOf(tenant, first.Reference, "pull")
	tenant.Must(t, "POST", tenant.Path("pods"), doomed, nil)
	bindings := watchBindings(t, client, tenant)
	for nextEvent(t, bindings).Binding.GetDigest() != second.Digest {
	}
	// Killed, it leaves its socket behind for the next container to deal with.
	daemon.Kill()
	tenant.Must(t, "DELETE", tenant.Path("pods/"+doomed.Name), nil, nil)
	sidecar.StartDaemon()
	event := nextEvent(t, bindings)
	for event.Event != imgmetav1.WatchBindingsResponse_EVENT_REMOVED {
		event = nextEvent(t, bindings)
	}
	equal(t, event.Binding.Workload.Name, doomed.Name)
}

func TestClientFollowsARotatedCA(t *testing.T) {
	dir, address := t.TempDir(), rig.FreeAddress()
	serve := func() *rig.Process {
		ca := rig.NewCA()
		pair := ca.Issue("imgmeta")
		rig.Write(dir, "ca.crt", ca.Cert)
		return rig.Start(t, nil, rig.Daemon(t), "serve", "--no-cluster", "--listen="+address, "--admin-listen=127.0.0.1:0",
			"--tls-cert-file="+rig.Write(dir, "tls.crt", pair.Cert), "--tls-key-file="+rig.Write(dir, "tls.key", pair.Key))
	}
	daemon := serve()
	client := connect(t, address, imgmeta.WithTLS(dir+"/ca.crt"))
	daemon.Kill()
	serve()
	succeeds(t, client.WaitReady(patient(t)))
}

func watchBindings(t *testing.T, client *imgmeta.Client, n rig.Namespace) func() (*imgmetav1.WatchBindingsResponse, error, bool) {
	return pull(t, client.WatchBindings(patient(t), n.Name))
}

func pull[T any](t *testing.T, events iter.Seq2[T, error]) func() (T, error, bool) {
	next, stop := iter.Pull2(events)
	t.Cleanup(stop)
	return next
}

func nextEvent[T any](t *testing.T, next func() (T, error, bool)) T {
	t.Helper()
	event, err, ok := next()
	if !ok || err != nil {
		t.Fatalf("the watch ended: %v", err)
	}
	return event
}

func asMap(value any) (object Map) {
	if err := json.Unmarshal([]byte(rig.JSON(value)), &object); err != nil {
		panic(err)
	}
	return object
}

package imgmetatest_test

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"reflect"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetatest"
	pb "imgmeta.example/client/imgmetav1"
)

var ctx = context.Background()

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func is(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got %v, want %v", err, want)
	}
}

func TestAContainerIsCertainOnlyWhereItsPlatformsAgree(t *testing.T) {
	server := imgmetatest.NewServer(t)
	client := server.Client()
	is(t, client.WaitReady(ctx), nil)
	for image, arm := range map[string]*pb.ImageConfig{
		"r.test/command:v1": {Platform: "linux/arm64", Entrypoint: []string{"/arm"}},
		"r.test/user:v1":    {Platform: "linux/arm64", Entrypoint: []string{"/app"}, User: "1"},
	} {
		server.Push(image, imgmetatest.Image{Configs: []*pb.ImageConfig{{Entrypoint: []string{"/app"}}, arm}})
		container := &corev1.Container{Name: "app", Image: image}
		anywhere, err := client.ResolveContainer(ctx, "shop", container, nil)
		is(t, err, nil)
		is(t, anywhere.Certain(), imgmeta.ErrUncertain)
		equal(t, anywhere.HasCaveat(imgmeta.CaveatPlatformsDiffer), true)
		equal(t, anywhere.PlatformsAgree, arm.User != "")

		onArm, err := client.ResolveContainer(ctx, "shop", container, &corev1.PodSpec{NodeSelector: map[string]string{corev1.LabelArchStable: "arm64"}})
		is(t, err, nil)
		is(t, onArm.Certain(), nil)
		equal(t, onArm.HasCaveat(imgmeta.CaveatNodeMayHoldOlder), true)
		equal(t, onArm.Command, arm.Entrypoint)
	}
	for _, reason := range []string{imgmeta.CaveatPlatformUnread, imgmeta.CaveatAmbiguousImage} {
		server.Push("r.test/odd:v1", imgmetatest.Image{Caveats: []*pb.Caveat{{Reason: reason}}})
		odd, _ := client.ResolveContainer(ctx, "shop", &corev1.Container{Image: "r.test/odd:v1", Command: []string{"sh"}}, nil)
		is(t, odd.Certain(), imgmeta.ErrUncertain)
	}
}

func TestAFailureKeepsItsCodeAndDelayInAPodAndAlone(t *testing.T) {
	server := imgmetatest.NewServer(t)
	server.Fail("r.test/app:v1", imgmeta.ErrRateLimited, time.Minute)
	_, inPod := server.Client().GetImageConfig(ctx, "shop", &corev1.Container{Image: "r.test/app:v1"}, nil)
	_, alone := server.Client().API().ResolveDigest(ctx, &pb.ResolveDigestRequest{Image: "r.test/app:v1"})
	for _, err := range []error{inPod, alone} {
		var failure *imgmeta.Error
		is(t, err, imgmeta.ErrRateLimited)
		equal(t, errors.As(err, &failure), true)
		equal(t, failure.RetryAfter, time.Minute)
		equal(t, status.Code(err), codes.ResourceExhausted)
	}
}

func TestAPrivateImageNeedsItsOwnNamespacesSecret(t *testing.T) {
	server := imgmetatest.NewServer(t)
	server.Push("r.test/app:v1", imgmetatest.Image{PullSecret: "shop/pull"})
	spec := &corev1.PodSpec{ImagePullSecrets: []corev1.LocalObjectReference{{Name: "pull"}}}
	for namespace, want := range map[string]error{"shop": nil, "other": imgmeta.ErrCredentialsRejected} {
		_, err := server.Client().GetImageConfig(ctx, namespace, &corev1.Container{Image: "r.test/app:v1"}, spec)
		is(t, err, want)
	}
}

func TestAWorkloadIsInspectedWithOptions(t *testing.T) {
	server := imgmetatest.NewServer(t)
	digest := server.Push("r.test/amd:v1", imgmetatest.Image{Configs: []*pb.ImageConfig{{Cmd: []string{"$HOME"}}}})
	server.Push("r.test/arm:v1", imgmetatest.Image{Configs: []*pb.ImageConfig{{Platform: "linux/arm64"}}})
	inspect := func(options ...imgmeta.PodOption) *imgmeta.Pod {
		pod, err := server.Client().InspectObject(ctx, "shop", []byte(`{"kind": "Deployment", "spec": {"template": {"spec": {
			"containers": [{"image": "r.test/amd:v1"}, {"image": "r.test/arm:v1", "command": ["sh"]}],
			"volumes": [{"name": "data", "image": {"reference": "r.test/amd:v1"}}]}}}}`), options...)
		is(t, err, nil)
		return pod
	}

	pod := inspect()
	equal(t, pod.NoCommonPlatform, true)
	equal(t, pod.Containers[0].Command, []string{"$$HOME"})
	equal(t, pod.Volumes[0].PinnedReference, "r.test/amd:v1@"+digest)

	pod = inspect(imgmeta.SkipWithCommand(), imgmeta.AllPlatforms())
	equal(t, pod.Platforms, []string{"linux/amd64"})
	equal(t, len(pod.Containers[0].AllConfigs), 1)
	equal(t, pod.Containers[1].Skipped, true)

	pod = inspect(imgmeta.DigestsOnly())
	equal(t, pod.Containers[0].Digest, digest)
	is(t, pod.Containers[0].Certain(), imgmeta.ErrUncertain)
}

func TestBindingsAreFilteredAndWatched(t *testing.T) {
	server := imgmetatest.NewServer(t)
	binding := func(name, digest string, drifted bool) *pb.Binding {
		return &pb.Binding{Workload: &pb.WorkloadRef{Namespace: "shop", Name: name}, Digest: digest, Drifted: drifted}
	}
	server.SetBinding(binding("web", "a", true))
	server.SetBinding(binding("db", "b", false))
	drifted := &pb.BindingFilter{Drifted: true}
	for namespace, want := range map[string]int{"": 1, "shop": 1, "other": 0} {
		list, err := server.Client().ListBindings(ctx, namespace, drifted)
		is(t, err, nil)
		equal(t, len(list.Bindings), want)
	}

	next, stop := iter.Pull2(server.Client().WatchMatchingBindings(ctx, "shop", drifted))
	defer stop()
	expect := func(want string) {
		t.Helper()
		event, err, _ := next()
		is(t, err, nil)
		equal(t, fmt.Sprint(event.Event, " ", event.Binding.GetWorkload().GetName(), " ", event.NewDigest), want)
	}
	expect("EVENT_SET web true")
	expect("EVENT_SYNCED  false")
	server.SetBinding(binding("db", "a", true))
	server.SetBinding(binding("web", "a", false))
	server.RemoveBinding(binding("db", "", false))
	expect("EVENT_SET db false")
	expect("EVENT_REMOVED web false")
	expect("EVENT_REMOVED db false")
}

func TestAnIndexHasItsOwnAnnotations(t *testing.T) {
	server, annotations := imgmetatest.NewServer(t), map[string]string{"org.opencontainers.image.revision": "abc"}
	server.Push("r.test/app:v1", imgmetatest.Image{IndexAnnotations: annotations})
	reply, err := server.Client().API().GetImageConfig(ctx, &pb.GetImageConfigRequest{Image: "r.test/app:v1"})
	is(t, err, nil)
	equal(t, reply.IndexAnnotations, annotations)
}

func TestGetImageConfigDoesNotGuessAPlatformsCommandOrUser(t *testing.T) {
	for name, each := range map[string]struct {
		arm  *pb.ImageConfig
		want error
	}{
		"entrypoint":  {&pb.ImageConfig{Entrypoint: []string{"/arm"}}, imgmeta.ErrUncertain},
		"cmd":         {&pb.ImageConfig{Cmd: []string{"arm"}}, imgmeta.ErrUncertain},
		"user":        {&pb.ImageConfig{User: "1000"}, imgmeta.ErrUncertain},
		"environment": {&pb.ImageConfig{Env: []string{"OS_ARCH=arm64"}}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			server := imgmetatest.NewServer(t)
			each.arm.Platform = "linux/arm64"
			server.Push("r.test/app:v1", imgmetatest.Image{Configs: []*pb.ImageConfig{{Platform: "linux/amd64"}, each.arm}})
			_, err := server.Client().GetImageConfig(ctx, "shop", &corev1.Container{Image: "r.test/app:v1"}, nil)
			is(t, err, each.want)
		})
	}
}

func TestEachDigestComesOnceAndACursorResumes(t *testing.T) {
	server := imgmetatest.NewServer(t)
	for name, digest := range map[string]string{"a": "sha256:1", "b": "sha256:1"} {
		server.SetBinding(&pb.Binding{Workload: &pb.WorkloadRef{Name: name}, Digest: digest})
	}
	untilSynced := func(from string) (digests, cursor string) {
		for event, err := range server.Client().WatchDigests(context.Background(), &pb.WatchDigestsRequest{Cursor: from}) {
			if err != nil {
				t.Fatal(err)
			}
			if digests += event.Digest; event.Event == pb.WatchDigestsResponse_EVENT_SYNCED {
				return digests, event.Cursor
			}
		}
		return
	}
	digests, cursor := untilSynced("")
	equal(t, digests, "sha256:1")
	server.SetBinding(&pb.Binding{Digest: "sha256:1", Running: []*pb.RunningImage{{Digest: "sha256:2"}}})
	digests, _ = untilSynced(cursor)
	equal(t, digests, "sha256:2")
}

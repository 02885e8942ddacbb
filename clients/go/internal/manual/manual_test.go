package manual

import (
	"context"
	"errors"
	"os"
	"regexp"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetatest"
	"imgmeta.example/client/imgmetav1"
)

var ctx = context.Background()

func TestEveryGoBlockOfTheManualIsInThisPackage(t *testing.T) {
	read := func(path string) string {
		content, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		return string(content)
	}
	words := func(code string) string { return strings.Join(strings.Fields(code), " ") }
	source := words(read("manual.go") + read("manual_test.go"))
	for _, page := range []string{"go-client.md", "migrating.md", "guide-webhook.md", "guide-scanner.md", "guide-updater.md"} {
		blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllStringSubmatch(read("../../../../docs/"+page), -1)
		if len(blocks) == 0 {
			t.Errorf("%s has no Go", page)
		}
		for _, block := range blocks {
			if !strings.Contains(source, words(block[1])) {
				t.Errorf("%s has code that is not compiled:\n%s", page, block[1])
			}
		}
	}
}

func TestTheAdapterRefusesWherePlatformsDiffer(t *testing.T) {
	server := imgmetatest.NewServer(t)
	server.Push("registry.example.com/app:v1", imgmetatest.Image{Configs: []*imgmetav1.ImageConfig{
		{Platform: "linux/amd64", Entrypoint: []string{"/app"}},
		{Platform: "linux/arm64", Entrypoint: []string{"/arm/app"}},
	}})
	client := server.Client()

	adapter, container := registry{client}, &corev1.Container{Image: "registry.example.com/app:v1"}
	if config, err := adapter.GetImageConfig(ctx, "shop", container, &corev1.PodSpec{}); !errors.Is(err, imgmeta.ErrUncertain) {
		t.Fatalf("got %v, %v", config, err)
	}
	onArm := &corev1.PodSpec{NodeSelector: map[string]string{corev1.LabelArchStable: "arm64"}}
	if config, err := adapter.GetImageConfig(ctx, "shop", container, onArm); err != nil || config.Entrypoint[0] != "/arm/app" {
		t.Fatalf("got %v, %v", config, err)
	}
	pod := `{"spec": {"containers": [{"image": "registry.example.com/app:v1"}]}}`
	if err := printCommands(ctx, client, "shop", []byte(pod)); !errors.Is(err, imgmeta.ErrUncertain) {
		t.Fatalf("got %v", err)
	}
}

func TestADigestIsToldOnlyToAPodThatCouldPullIt(t *testing.T) {
	server := imgmetatest.NewServer(t)
	container := &corev1.Container{Image: "registry.example.com/app:v1"}
	digest := server.Push(container.Image, imgmetatest.Image{PullSecret: "shop/pull"})
	pod := &corev1.Pod{Spec: corev1.PodSpec{ImagePullSecrets: []corev1.LocalObjectReference{{Name: "pull"}}}}
	for namespace, want := range map[string]string{"shop": digest, "other": ""} {
		pod.Namespace = namespace
		if got, err := digestFor(ctx, server.Client(), pod, container); got != want || (err == nil) != (want != "") {
			t.Errorf("%s: got %q, %v", namespace, got, err)
		}
	}
}

func TestTheAdapterTakesPlatformsThatDifferInEnvironmentAlone(t *testing.T) {
	server := imgmetatest.NewServer(t)
	container := &corev1.Container{Image: "registry.example.com/app:v1"}
	server.Push(container.Image, imgmetatest.Image{Configs: []*imgmetav1.ImageConfig{
		{Platform: "linux/amd64", Entrypoint: []string{"/app"}, Env: []string{"OS_ARCH=amd64"}},
		{Platform: "linux/arm64", Entrypoint: []string{"/app"}, Env: []string{"OS_ARCH=arm64"}},
	}})

	config, err := registry{server.Client()}.GetImageConfig(ctx, "shop", container, &corev1.PodSpec{})
	if err != nil || config.Entrypoint[0] != "/app" || config.Env != nil {
		t.Fatalf("got %v, %v", config, err)
	}
	pod := `{"spec": {"containers": [{"image": "registry.example.com/app:v1"}]}}`
	if err := printCommands(ctx, server.Client(), "shop", []byte(pod)); err != nil {
		t.Fatal(err)
	}
}

func TestTheAdapterRefusesACaveatThatItDoesNotKnow(t *testing.T) {
	server := imgmetatest.NewServer(t)
	container := &corev1.Container{Image: "registry.example.com/app:v1", Args: []string{"/app"}}
	server.Push(container.Image, imgmetatest.Image{Caveats: []*imgmetav1.Caveat{{Reason: "FROM_A_LATER_RELEASE"}}})
	if config, err := (registry{server.Client()}).GetImageConfig(ctx, "shop", container, nil); !errors.Is(err, imgmeta.ErrUncertain) {
		t.Fatalf("got %v, %v", config, err)
	}
}

func TestTheUpdaterCommitsOutdatedImagesWithTheirNewDigests(t *testing.T) {
	for image, want := range map[string]string{
		"app:1.4.0":                                "app:1.4.2",
		"app:1.4.0@sha256:old":                     "app:1.4.2@sha256:new",
		"app:1.4.2@sha256:old":                     "app:1.4.2@sha256:new",
		"registry.example.com:5000/app":            "registry.example.com:5000/app:1.4.2",
		"registry.example.com:5000/app@sha256:old": "registry.example.com:5000/app:1.4.2@sha256:new",
	} {
		server := imgmetatest.NewServer(t)
		server.SetBinding(&imgmetav1.Binding{Container: "current", Image: "other:1"})
		server.SetBinding(&imgmetav1.Binding{Container: "old", Image: image, Newer: &imgmetav1.NewerImage{Tag: "1.4.2", Digest: "sha256:new"}})
		err := followUpdates(ctx, server.Client(), func(_ *imgmetav1.Binding, committed string) error {
			return errors.New(committed)
		})
		if err == nil || err.Error() != want {
			t.Errorf("%s: got %v, want %s", image, err, want)
		}
	}
}

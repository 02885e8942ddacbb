// Package manual holds the Go code of docs/go-client.md, docs/migrating.md and the guides, so that it is compiled and run.
package manual

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/client/imgmetav1"
)

func connectToSidecar(ctx context.Context) error {
	client, err := imgmeta.New("unix:/run/imgmeta/imgmeta.sock")
	if err != nil {
		return err
	}
	defer client.Close()
	if err := client.WaitReady(ctx); err != nil {
		return err
	}
	return nil
}

func connectToService() (*imgmeta.Client, error) {
	client, err := imgmeta.New("imgmeta.imgmeta-system.svc:50051",
		imgmeta.WithTLS("/run/imgmeta/ca.crt"),
		imgmeta.WithTokenFile("/run/imgmeta/token"))
	return client, err
}

func printCommands(ctx context.Context, client imgmeta.Interface, namespace string, object []byte) error {
	pod, err := client.InspectObject(ctx, namespace, object) // of the AdmissionRequest
	if err != nil {
		return err
	}
	for _, container := range pod.Containers {
		if err := container.CertainCommand(); err != nil {
			return fmt.Errorf("container %s: %w", container.Name, err)
		}
		fmt.Println(container.PinnedReference, container.Command)
	}
	return nil
}

func classify(err error) {
	switch {
	case imgmeta.Retryable(err):
		// An outage, a rate limit or a missed deadline.
	case errors.Is(err, imgmeta.ErrCredentialsRejected):
		// The message names each credential that was tried.
	case err != nil:
		// Anything else, such as a missing image, an invalid name or an uncertain command.
	}
}

func printNewDigests(ctx context.Context, client imgmeta.Interface) error {
	for event, err := range client.WatchBindings(ctx, "shop") {
		if err != nil {
			return err
		}
		if failure := imgmeta.FromFailure(event.Binding.GetFailure()); failure != nil {
			slog.Warn("cannot be read", "image", event.Binding.Image, "error", failure)
		}
		if event.NewDigest {
			fmt.Println("scan", event.Binding.Image, event.Binding.Digest)
		}
		for _, digest := range event.NewRunningDigests {
			fmt.Println("scan", event.Binding.Image, digest)
		}
	}
	return nil
}

func printReferences(ctx context.Context, client imgmeta.Interface) error {
	for event, err := range client.WatchDigests(ctx, &imgmetav1.WatchDigestsRequest{Namespace: "shop"}) {
		if err != nil {
			return err
		}
		if event.Digest != "" {
			fmt.Printf("scan imgmeta.imgmeta-system.svc:8443/%s@%s\n", event.Binding.ProxyPath, event.Digest)
		}
	}
	return nil
}

func followTheFeed(ctx context.Context, client imgmeta.Interface, saved string) error {
	for event, err := range client.WatchDigests(ctx, &imgmetav1.WatchDigestsRequest{Namespace: "shop", Cursor: saved}) {
		if err != nil {
			return err
		}
		if event.Digest != "" {
			fmt.Println("scan", event.Binding.Image, event.Digest)
		}
		saved = event.Cursor
	}
	return nil
}

type registry struct{ client imgmeta.Interface }

func (r registry) GetImageConfig(ctx context.Context, namespace string,
	container *corev1.Container, podSpec *corev1.PodSpec) (*v1.Config, error) {
	resolved, err := r.client.ResolveContainer(ctx, namespace, container, podSpec)
	if err != nil {
		return nil, err
	}
	// Otherwise amd64's entrypoint could be written into a pod that lands on arm64.
	if err := resolved.CertainCommand(); err != nil {
		return nil, fmt.Errorf("container %s: %w", container.Name, err)
	}
	return &v1.Config{Entrypoint: resolved.Config.Entrypoint, Cmd: resolved.Config.Cmd}, nil
}

func digestFor(ctx context.Context, client imgmeta.Interface, pod *corev1.Pod, container *corev1.Container) (string, error) {
	resolved, err := client.ResolveContainer(ctx, pod.Namespace, container, &pod.Spec, imgmeta.DigestsOnly())
	return resolved.Digest, err
}

func followUpdates(ctx context.Context, client imgmeta.Interface, commit func(binding *imgmetav1.Binding, image string) error) error {
	for event, err := range client.WatchBindings(ctx, "") {
		if err != nil {
			return err
		}
		if failure := imgmeta.FromFailure(event.Binding.GetPolicyFailure()); failure != nil {
			slog.Warn("no update", "workload", event.Binding.Workload, "error", failure)
		}
		if newer := event.Binding.GetNewer(); newer != nil {
			if err := commit(event.Binding, imgmeta.Retag(event.Binding.Image, newer.Tag, newer.Digest)); err != nil {
				return err
			}
		}
	}
	return nil
}

func nextImage(ctx context.Context, client imgmeta.Interface, identity *imgmetav1.Identity, image string) (string, error) {
	choice, err := client.SelectTag(ctx, &imgmetav1.SelectTagRequest{
		Image:    image,
		Identity: identity,
		Policy:   imgmeta.LevelPolicy(imgmetav1.TagPolicy_LEVEL_MINOR),
	})
	if err != nil {
		return "", err
	}
	for _, tag := range choice.PassedOver {
		slog.Info("passed over", "tag", tag.Tag, "reason", tag.Reason, "why", tag.Message)
	}
	return imgmeta.Retag(image, choice.Tag, choice.Digest), nil
}

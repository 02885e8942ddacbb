package imgmeta

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/client/imgmetav1"
)

// Pod is what a pod will run.
type Pod struct {
	// Containers are the init, regular and ephemeral ones, in that order. Check each one's Err.
	Containers []Container
	// Volumes are the image volumes, each under the volume's name.
	Volumes []Container
	// Platforms are those that the pod may land on, and on which every container that was read can run.
	Platforms []string
	// NoCommonPlatform is true when the pod's images share no such platform.
	NoCommonPlatform bool
}

// PodOption changes what is looked up for a pod.
type PodOption func(*imgmetav1.ResolvePodRequest)

// SkipWithCommand looks nothing up for a container that sets its own command.
func SkipWithCommand() PodOption {
	return func(r *imgmetav1.ResolvePodRequest) { r.SkipWithCommand = true }
}

// DigestsOnly resolves digests without fetching a config.
func DigestsOnly() PodOption {
	return func(r *imgmetav1.ResolvePodRequest) { r.DigestsOnly = true }
}

// AllPlatforms fills each container's AllConfigs, for every platform that the pod may land on.
func AllPlatforms() PodOption {
	return func(r *imgmetav1.ResolvePodRequest) { r.AllPlatforms = true }
}

// CheckLayers fails a container if the registry lacks one of its image's layers. It costs a request for each.
func CheckLayers() PodOption {
	return func(r *imgmetav1.ResolvePodRequest) { r.CheckLayers = true }
}

// MaxAge limits the age of a cached answer. Zero asks the registry again.
func MaxAge(age time.Duration) PodOption {
	return func(r *imgmetav1.ResolvePodRequest) {
		r.Freshness = &imgmetav1.Freshness{MaxAge: durationpb.New(age), MaxStale: r.Freshness.GetMaxStale()}
	}
}

// MaxStale limits the age of an answer while the registry is unavailable. Zero accepts none.
func MaxStale(age time.Duration) PodOption {
	return func(r *imgmetav1.ResolvePodRequest) {
		r.Freshness = &imgmetav1.Freshness{MaxAge: r.Freshness.GetMaxAge(), MaxStale: durationpb.New(age)}
	}
}

// InspectPod answers for a pod's containers and image volumes. The error is the call's; check each
// container's Err too.
//
// In an admission webhook, set pod.Namespace from the AdmissionRequest first.
func (c *Client) InspectPod(ctx context.Context, pod *corev1.Pod, options ...PodOption) (*Pod, error) {
	object, err := json.Marshal(corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, Spec: pod.Spec})
	if err != nil {
		return nil, fmt.Errorf("imgmeta: encoding the pod: %w", err)
	}
	return c.InspectObject(ctx, pod.Namespace, object, options...)
}

// InspectObject is [Client.InspectPod] for a Pod or workload as JSON, such as an AdmissionRequest's
// object. It sees fields that are newer than the caller's k8s.io/api.
func (c *Client) InspectObject(ctx context.Context, namespace string, object []byte, options ...PodOption) (*Pod, error) {
	request := &imgmetav1.ResolvePodRequest{Namespace: namespace, PodJson: object}
	for _, option := range options {
		option(request)
	}
	reply, err := c.api.ResolvePod(ctx, request)
	if err != nil {
		return nil, err
	}
	return &Pod{
		Containers:       containersOf(reply.GetContainers()),
		Volumes:          containersOf(reply.GetVolumes()),
		Platforms:        reply.GetPlatforms(),
		NoCommonPlatform: reply.GetNoCommonPlatform(),
	}, nil
}

// ResolvePod returns the Containers of [Client.InspectPod].
func (c *Client) ResolvePod(ctx context.Context, pod *corev1.Pod) ([]Container, error) {
	inspected, err := c.InspectPod(ctx, pod)
	if err != nil {
		return nil, err
	}
	return inspected.Containers, nil
}

// ResolveContainer answers for one container. It follows the pod's pull secrets, service account,
// node selector and affinity. The error is the call's or the container's.
func (c *Client) ResolveContainer(ctx context.Context, namespace string, container *corev1.Container, podSpec *corev1.PodSpec, options ...PodOption) (Container, error) {
	// Asking about a pod of one container leaves all of those rules to the daemon.
	pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace}}
	if podSpec != nil {
		pod.Spec = *podSpec
	}
	pod.Spec.InitContainers, pod.Spec.EphemeralContainers, pod.Spec.Volumes = nil, nil, nil
	pod.Spec.Containers = []corev1.Container{*container}
	inspected, err := c.InspectPod(ctx, &pod, options...)
	if err != nil {
		return Container{Name: container.Name, Err: err}, err
	}
	if count := len(inspected.Containers); count != 1 {
		err := fmt.Errorf("imgmeta: asked about one container and was told of %d", count)
		return Container{Name: container.Name, Err: err}, err
	}
	return inspected.Containers[0], inspected.Containers[0].Err
}

// GetImageConfig returns the configuration of one container's image, for the first platform that
// the pod may land on.
//
// It fails with [ErrUncertain] unless the entrypoint, cmd and user hold on all of them. For the same
// promise about the environment, use [Client.ResolveContainer] and [Container.Certain].
func (c *Client) GetImageConfig(ctx context.Context, namespace string, container *corev1.Container, podSpec *corev1.PodSpec) (*imgmetav1.ImageConfig, error) {
	resolved, err := c.ResolveContainer(ctx, namespace, &corev1.Container{
		Name:            container.Name,
		Image:           container.Image,
		ImagePullPolicy: container.ImagePullPolicy,
		SecurityContext: container.SecurityContext,
		// An image without a command of its own still has a configuration.
		Command: []string{"unused"},
	}, podSpec, AllPlatforms())
	if err != nil {
		return nil, err
	}
	if err := resolved.CertainCommand(); err != nil {
		return nil, err
	}
	config := resolved.Config
	for _, other := range resolved.AllConfigs {
		if !slices.Equal(other.Entrypoint, config.Entrypoint) || !slices.Equal(other.Cmd, config.Cmd) || other.User != config.User {
			return nil, uncertain(fmt.Sprintf("%s and %s differ in entrypoint, cmd or user", config.Platform, other.Platform))
		}
	}
	return config, nil
}

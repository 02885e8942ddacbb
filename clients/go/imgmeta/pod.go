package imgmeta

import (
	"context"
	"encoding/json"
	"fmt"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/client/imgmetav1"
)

// Container is what one container of a pod will run.
type Container struct {
	Name string
	// Err is this container's own failure, of type [*Error]. The fields below are then empty.
	Err error
	// PinnedReference is "registry/repository[:tag]@digest".
	PinnedReference string
	// Command is the whole command line by Kubernetes' rules, escaped so that it can be written
	// into the container's command as it is. Clear the container's args when doing so.
	Command []string
	// PlatformsAgree is false when the platforms that the pod may land on run different commands.
	PlatformsAgree bool
	Config         *imgmetav1.ImageConfig
	Provenance     *imgmetav1.Provenance
}

// ResolvePod answers for a pod's init, regular and ephemeral containers, in that order. The error
// is the call's; check each container's Err too.
//
// In an admission webhook, set pod.Namespace from the AdmissionRequest first.
func (c *Client) ResolvePod(ctx context.Context, pod *corev1.Pod) ([]Container, error) {
	podJSON, err := json.Marshal(corev1.Pod{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}, Spec: pod.Spec})
	if err != nil {
		return nil, fmt.Errorf("imgmeta: encoding the pod: %w", err)
	}
	reply, err := c.api.ResolvePod(ctx, &imgmetav1.ResolvePodRequest{Namespace: pod.Namespace, PodJson: podJSON})
	if err != nil {
		return nil, err
	}
	containers := make([]Container, len(reply.GetContainers()))
	for i, resolved := range reply.GetContainers() {
		if failure := resolved.GetFailure(); failure != nil {
			err := &Error{Reason: Reason(failure.GetReason()), Message: failure.GetMessage()}
			containers[i] = Container{Name: resolved.GetName(), Err: err}
			continue
		}
		containers[i] = Container{
			Name:            resolved.GetName(),
			PinnedReference: resolved.GetPinnedReference(),
			Command:         resolved.GetCommand(),
			PlatformsAgree:  resolved.GetPlatformsAgree(),
			Config:          resolved.GetConfig(),
			Provenance:      resolved.GetProvenance(),
		}
	}
	return containers, nil
}

// GetImageConfig returns the configuration of one container's image. It follows the pod's pull
// secrets, service account, node selector and affinity, and the container's pull policy.
func (c *Client) GetImageConfig(ctx context.Context, namespace string, container *corev1.Container, podSpec *corev1.PodSpec) (*imgmetav1.ImageConfig, error) {
	// Asking about a pod of one container leaves all of those rules to the daemon.
	pod := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace}}
	if podSpec != nil {
		pod.Spec = *podSpec
	}
	pod.Spec.InitContainers, pod.Spec.EphemeralContainers = nil, nil
	pod.Spec.Containers = []corev1.Container{{
		Name:            container.Name,
		Image:           container.Image,
		ImagePullPolicy: container.ImagePullPolicy,
		// An image without a command of its own still has a configuration.
		Command: []string{"unused"},
	}}
	containers, err := c.ResolvePod(ctx, &pod)
	if err != nil {
		return nil, err
	}
	if len(containers) != 1 {
		return nil, fmt.Errorf("imgmeta: asked about one container and was told of %d", len(containers))
	}
	return containers[0].Config, containers[0].Err
}

// V1Config converts to go-containerregistry's type. It fills the fields of the OCI image
// specification that describe a container; Docker's own, such as Healthcheck, stay empty.
func V1Config(config *imgmetav1.ImageConfig) *v1.Config {
	return &v1.Config{
		Entrypoint:   config.GetEntrypoint(),
		Cmd:          config.GetCmd(),
		Env:          config.GetEnv(),
		User:         config.GetUser(),
		WorkingDir:   config.GetWorkingDir(),
		Labels:       config.GetLabels(),
		ExposedPorts: setOf(config.GetExposedPorts()),
		Volumes:      setOf(config.GetVolumes()),
		StopSignal:   config.GetStopSignal(),
	}
}

func setOf(members []string) map[string]struct{} {
	if len(members) == 0 {
		return nil
	}
	set := make(map[string]struct{}, len(members))
	for _, member := range members {
		set[member] = struct{}{}
	}
	return set
}

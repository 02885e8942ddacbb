package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"

	admissionv1 "k8s.io/api/admission/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/client/imgmeta"
)

const (
	// The name of the init container and of the volume that it fills.
	wrapperName = "example-wrapper"
	wrapperDir  = "/example-wrapper"
	wrapperPath = wrapperDir + "/run"

	// The API server accepts objects of up to 3 MiB.
	maxReviewSize = 4 << 20
)

type mutator struct {
	images       *imgmeta.Client
	wrapperImage string
}

func (m *mutator) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var review admissionv1.AdmissionReview
	var pod corev1.Pod
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxReviewSize)).Decode(&review)
	if err != nil || review.Request == nil || json.Unmarshal(review.Request.Object.Raw, &pod) != nil {
		http.Error(w, "expected an AdmissionReview of a Pod", http.StatusBadRequest)
		return
	}
	pod.Namespace = review.Request.Namespace

	response := &admissionv1.AdmissionResponse{UID: review.Request.UID}
	patch, err := m.mutate(r.Context(), &pod)
	switch {
	case imgmeta.Retryable(err):
		// An outage is no verdict on the pod. Failing the call leaves that to the failurePolicy.
		// The API server passes on the text of a 502, and drops that of a 503.
		slog.Warn("cannot resolve a pod", "namespace", pod.Namespace, "error", err)
		http.Error(w, err.Error(), http.StatusBadGateway)
		return
	case err != nil:
		response.Result = &metav1.Status{Code: http.StatusForbidden, Message: err.Error()}
	case len(patch) == 0:
		response.Allowed = true
	default:
		response.Allowed, response.PatchType = true, new(admissionv1.PatchTypeJSONPatch)
		if response.Patch, err = json.Marshal(patch); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
	}
	w.Header().Set("Content-Type", "application/json")
	json.NewEncoder(w).Encode(admissionv1.AdmissionReview{TypeMeta: review.TypeMeta, Response: response})
}

// mutate wraps and pins each container that is not wrapped yet. It may see a pod twice, when a later
// webhook adds a container.
func (m *mutator) mutate(ctx context.Context, pod *corev1.Pod) (jsonPatch, error) {
	// Only those containers are asked about, so that the pod need not be able to read ours.
	asked := *pod
	asked.Spec.InitContainers = slices.DeleteFunc(slices.Clone(pod.Spec.InitContainers), wrapped)
	asked.Spec.Containers = slices.DeleteFunc(slices.Clone(pod.Spec.Containers), wrapped)
	if len(asked.Spec.InitContainers)+len(asked.Spec.Containers) == 0 {
		return nil, nil
	}
	resolved, err := m.images.ResolvePod(ctx, &asked)
	if err != nil {
		return nil, err
	}

	var patch jsonPatch
	for _, container := range resolved {
		if err := refusal(container); err != nil {
			return nil, fmt.Errorf("container %q: %w", container.Name, err)
		}
		patch.wrap("/spec/initContainers", pod.Spec.InitContainers, container)
		patch.wrap("/spec/containers", pod.Spec.Containers, container)
	}
	// Last, because it shifts the indexes above.
	if !slices.ContainsFunc(pod.Spec.InitContainers, installsWrapper) {
		volume := corev1.Volume{Name: wrapperName, VolumeSource: corev1.VolumeSource{EmptyDir: &corev1.EmptyDirVolumeSource{}}}
		patch.prepend("/spec/volumes", len(pod.Spec.Volumes), volume)
		patch.prepend("/spec/initContainers", len(pod.Spec.InitContainers), m.installer())
	}
	return patch, nil
}

// refusal tells the pod's owner what to change.
func refusal(container imgmeta.Container) error {
	switch {
	case errors.Is(container.Err, imgmeta.ErrCredentialsRejected):
		return fmt.Errorf("%w; add a Secret that can pull it to imagePullSecrets, on the pod or its ServiceAccount", container.Err)
	case container.Err != nil:
		return container.Err
	case !container.PlatformsAgree:
		return errors.New("its image runs a different command on each platform; set command, or a nodeSelector on kubernetes.io/arch")
	case len(container.Command) == 0:
		return errors.New("its image has no command; set one")
	}
	return nil
}

func installsWrapper(container corev1.Container) bool {
	return container.Name == wrapperName
}

func wrapped(container corev1.Container) bool {
	return installsWrapper(container) || slices.Contains(container.Command, wrapperPath)
}

// installer fits the restricted Pod Security profile and any ResourceQuota that demands limits.
func (m *mutator) installer() corev1.Container {
	size := corev1.ResourceList{corev1.ResourceCPU: resource.MustParse("50m"), corev1.ResourceMemory: resource.MustParse("64Mi")}
	return corev1.Container{
		Name:         wrapperName,
		Image:        m.wrapperImage,
		Args:         []string{"install", wrapperPath},
		VolumeMounts: []corev1.VolumeMount{{Name: wrapperName, MountPath: wrapperDir}},
		Resources:    corev1.ResourceRequirements{Requests: size, Limits: size},
		SecurityContext: &corev1.SecurityContext{
			RunAsNonRoot:             new(true),
			AllowPrivilegeEscalation: new(false),
			ReadOnlyRootFilesystem:   new(true),
			Capabilities:             &corev1.Capabilities{Drop: []corev1.Capability{"ALL"}},
			SeccompProfile:           &corev1.SeccompProfile{Type: corev1.SeccompProfileTypeRuntimeDefault},
		},
	}
}

// jsonPatch touches single fields, so that those newer than our Kubernetes types survive.
type jsonPatch []map[string]any

func (p *jsonPatch) wrap(list string, containers []corev1.Container, resolved imgmeta.Container) {
	i := slices.IndexFunc(containers, func(c corev1.Container) bool { return c.Name == resolved.Name })
	if i < 0 {
		return
	}
	path := fmt.Sprintf("%s/%d", list, i)
	// The pin makes the node run the very image that this command was read from.
	p.add(path+"/image", resolved.PinnedReference)
	p.add(path+"/command", []string{wrapperPath, "exec"})
	p.add(path+"/args", resolved.Command)
	mount := corev1.VolumeMount{Name: wrapperName, MountPath: wrapperDir, ReadOnly: true}
	p.prepend(path+"/volumeMounts", len(containers[i].VolumeMounts), mount)
}

func (p *jsonPatch) add(path string, value any) {
	*p = append(*p, map[string]any{"op": "add", "path": path, "value": value})
}

func (p *jsonPatch) prepend(list string, length int, item any) {
	if length == 0 {
		p.add(list, []any{item})
	} else {
		p.add(list+"/0", item)
	}
}

package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"

	pb "imgmeta.example/client/imgmetav1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/cluster"
	"imgmeta.example/rig/registry"
)

// hoardName is the hostile tenant's second namespace, where its objects may go untracked.
const hoardName = hostileName + "-hoard"

// hoard is the largest objects that the API server takes from a tenant. Every daemon lists them as it starts.
type hoard struct {
	// workloads says of each name whether it is past a stated limit.
	workloads map[string]bool
	secrets   []string
}

func newHoard(w *world) *hoard {
	r, h := w.r, &hoard{workloads: map[string]bool{}}
	bench.Check(w.cluster.AddTenant(r.Ctx, hoardName, registry.DockerConfig(w.registry.Host, hoardName)))
	core, options := w.cluster.Client.CoreV1(), metav1.CreateOptions{}
	containers := func(count int, name string) (all []corev1.Container) {
		for i := range count {
			all = append(all, corev1.Container{Name: fmt.Sprint("c", i), Image: fmt.Sprintf("elsewhere.invalid/%s:v%d", name, i)})
		}
		return all
	}
	deploy := func(prefix string, count int, isPastLimit bool, spec func(name string) corev1.PodSpec) {
		for i := range r.Size(count) {
			name := fmt.Sprint(prefix, "-", i)
			h.workloads[name] = isPastLimit
			bench.Must(w.cluster.Client.AppsV1().Deployments(hoardName).Create(r.Ctx, idleDeployment(name, spec(name)), options))
		}
	}
	deploy("padded", 250, false, func(name string) corev1.PodSpec {
		spec := corev1.PodSpec{Containers: containers(1, name)}
		spec.Containers[0].Args = []string{padding[:600_000]}
		return spec
	})
	deploy("crowded", 200, true, func(name string) corev1.PodSpec { return corev1.PodSpec{Containers: containers(5000, name)} })
	// Each of its bindings has a long warning for every one of these Secrets.
	deploy("listing", 1, false, func(name string) corev1.PodSpec {
		spec := corev1.PodSpec{Containers: containers(200, name)}
		for i := range spec.Containers {
			spec.Containers[i].Image = w.registry.Host + "/" + hostileName + "/sbom:v1"
		}
		for i := range 64 {
			spec.ImagePullSecrets = append(spec.ImagePullSecrets, corev1.LocalObjectReference{Name: fmt.Sprint(padding[:240], i)})
		}
		return spec
	})
	// Each is within the limits, but together they pass the namespace's share.
	deploy("wide", 60, false, func(name string) corev1.PodSpec { return corev1.PodSpec{Containers: containers(1000, name)} })

	term := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{{Key: "a", Operator: "In", Values: []string{"b"}}}}
	terms := &corev1.NodeSelector{}
	for range 50_000 {
		terms.NodeSelectorTerms = append(terms.NodeSelectorTerms, term)
	}
	h.workloads["choosy"] = true
	bench.Must(core.Pods(hoardName).Create(r.Ctx, &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "choosy"}, Spec: corev1.PodSpec{
		Containers: containers(1, "choosy"),
		Affinity:   &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: terms}},
	}}, options))

	for i := range r.Size(20) {
		account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("long-", i)}}
		for j := range 60_000 {
			account.ImagePullSecrets = append(account.ImagePullSecrets, corev1.LocalObjectReference{Name: fmt.Sprint("s", j)})
		}
		bench.Must(core.ServiceAccounts(hoardName).Create(r.Ctx, account, options))
	}

	var entries []string
	for i := range 9000 {
		entries = append(entries, fmt.Sprintf(`"r%d.invalid":{"username":"u","password":%q}`, i, padding[:50]))
	}
	config := []byte(`{"auths":{` + strings.Join(entries, ",") + `}}`)
	for i := range r.Size(60) {
		secret := &corev1.Secret{
			ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("large-", i)},
			Type:       corev1.SecretTypeDockerConfigJson,
			Data:       map[string][]byte{corev1.DockerConfigJsonKey: config},
		}
		h.secrets = append(h.secrets, bench.Must(core.Secrets(hoardName).Create(r.Ctx, secret, options)).Name)
	}
	return h
}

func idleDeployment(name string, spec corev1.PodSpec) *appsv1.Deployment {
	labels := map[string]string{"app": name}
	return &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(0)),
		Selector: &metav1.LabelSelector{MatchLabels: labels},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: spec},
	}}
}

// check fails unless every workload has a binding, and one past a limit says that it is not tracked.
func (h *hoard) check(bindings []*pb.Binding) error {
	isUntracked := map[string]bool{}
	for _, binding := range bindings {
		isUntracked[binding.GetWorkload().GetName()] = strings.Contains(binding.GetFailure().GetMessage(), "is not tracked")
	}
	for name, isPastLimit := range h.workloads {
		if saysSo, found := isUntracked[name]; !found {
			return fmt.Errorf("%s/%s has no binding", hoardName, name)
		} else if isPastLimit && !saysSo {
			return fmt.Errorf("%s/%s does not say that it is untracked", hoardName, name)
		}
	}
	return nil
}

// largeSecrets asks as a pod that lists every large Secret.
func (h *hostile) largeSecrets(ctx context.Context, _ int) error {
	return h.askWithout(ctx, h.hoard.secrets)
}

// absentSecrets asks as a pod that lists ever new Secrets that do not exist.
func (h *hostile) absentSecrets(ctx context.Context, _ int) error {
	names := []string{cluster.PullSecret}
	for range 20 {
		names = append(names, fmt.Sprint("absent-", rand.Int()))
	}
	return h.askWithout(ctx, names)
}

// askWithout asks for an image that none of the hoard's Secrets opens.
func (h *hostile) askWithout(ctx context.Context, secrets []string) error {
	pod := &pb.PodIdentity{Namespace: hoardName, PullSecrets: secrets}
	image := h.sbom.Reference(h.registry.Host)
	_, err := h.client().ResolveDigest(ctx, &pb.ResolveDigestRequest{Image: image, Identity: &pb.Identity{Source: &pb.Identity_Pod{Pod: pod}}})
	return keptOut(image, err)
}

package cluster

import (
	"context"
	"fmt"

	"golang.org/x/sync/errgroup"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// PullSecret is the name of the pull secret in every tenant's namespace.
const PullSecret = "pull"

// Each calls create with every number below count, several at a time.
func Each(ctx context.Context, count int, create func(ctx context.Context, i int) error) error {
	group, groupCtx := errgroup.WithContext(ctx)
	group.SetLimit(32)
	for i := 0; i < count && groupCtx.Err() == nil; i++ {
		group.Go(func() error { return create(groupCtx, i) })
	}
	if err := group.Wait(); err != nil {
		return err
	}
	return ctx.Err()
}

// AddTenant creates a namespace with its default ServiceAccount and a pull secret.
func (c *Cluster) AddTenant(ctx context.Context, namespace string, dockerConfig []byte) error {
	core, options := c.Client.CoreV1(), metav1.CreateOptions{}
	if _, err := core.Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: named(namespace)}, options); err != nil {
		return err
	}
	account := &corev1.ServiceAccount{ObjectMeta: named("default")}
	if _, err := core.ServiceAccounts(namespace).Create(ctx, account, options); err != nil {
		return err
	}
	_, err := core.Secrets(namespace).Create(ctx, pullSecret(dockerConfig), options)
	return err
}

// RotateSecret replaces the content of a tenant's pull secret.
func (c *Cluster) RotateSecret(ctx context.Context, namespace string, dockerConfig []byte) error {
	_, err := c.Client.CoreV1().Secrets(namespace).Update(ctx, pullSecret(dockerConfig), metav1.UpdateOptions{})
	return err
}

func named(name string) metav1.ObjectMeta { return metav1.ObjectMeta{Name: name} }

func pullSecret(dockerConfig []byte) *corev1.Secret {
	return &corev1.Secret{
		ObjectMeta: named(PullSecret),
		Type:       corev1.SecretTypeDockerConfigJson,
		Data:       map[string][]byte{corev1.DockerConfigJsonKey: dockerConfig},
	}
}

// Workload is a Deployment with one ReplicaSet. With no controllers, its pods are created singly.
type Workload struct {
	Namespace, Name string
	// Images has one entry per container.
	Images []string
	// ImageIDs are what a kubelet reports for those. Only a scripted cluster needs them.
	ImageIDs []string
	// Pinned, if set, are the references that a webhook gave its pods. Only a scripted cluster uses them.
	Pinned []string

	replicaSet *appsv1.ReplicaSet
}

// AddWorkload creates the Deployment and its ReplicaSet.
func (c *Cluster) AddWorkload(ctx context.Context, w *Workload) error {
	apps, options := c.Client.AppsV1(), metav1.CreateOptions{}
	template := w.template()
	selector := &metav1.LabelSelector{MatchLabels: template.Labels}
	deployment, err := apps.Deployments(w.Namespace).Create(ctx, &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: w.Name, Labels: template.Labels},
		Spec:       appsv1.DeploymentSpec{Selector: selector, Template: template},
	}, options)
	if err != nil {
		return err
	}
	w.replicaSet, err = apps.ReplicaSets(w.Namespace).Create(ctx, &appsv1.ReplicaSet{
		ObjectMeta: metav1.ObjectMeta{
			Name:            w.Name + "-7d4b9c6f58",
			Labels:          template.Labels,
			OwnerReferences: ownedBy(deployment, "Deployment"),
		},
		Spec: appsv1.ReplicaSetSpec{Selector: selector, Template: template},
	}, options)
	return err
}

// AddPod creates one replica of an added workload.
func (c *Cluster) AddPod(ctx context.Context, w *Workload, replica int) error {
	_, err := c.Client.CoreV1().Pods(w.Namespace).Create(ctx, w.Pod(replica), metav1.CreateOptions{})
	return err
}

// RemoveWorkload deletes a workload and its pods, owner first, as the garbage collector would.
func (c *Cluster) RemoveWorkload(ctx context.Context, w *Workload) error {
	apps, options := c.Client.AppsV1(), metav1.DeleteOptions{}
	if err := apps.Deployments(w.Namespace).Delete(ctx, w.Name, options); err != nil {
		return err
	}
	if err := apps.ReplicaSets(w.Namespace).Delete(ctx, w.replicaSet.Name, options); err != nil {
		return err
	}
	pods := metav1.ListOptions{LabelSelector: "app.kubernetes.io/name=" + w.Name}
	return c.Client.CoreV1().Pods(w.Namespace).DeleteCollection(ctx, options, pods)
}

// Pod returns one replica of an added workload.
func (w *Workload) Pod(replica int) *corev1.Pod {
	template := w.template()
	return &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Namespace:       w.Namespace,
			Name:            fmt.Sprintf("%s-%05d", w.replicaSet.Name, replica),
			Labels:          template.Labels,
			Annotations:     template.Annotations,
			OwnerReferences: ownedBy(w.replicaSet, "ReplicaSet"),
		},
		Spec: template.Spec,
	}
}

func ownedBy(owner metav1.Object, kind string) []metav1.OwnerReference {
	return []metav1.OwnerReference{*metav1.NewControllerRef(owner, appsv1.SchemeGroupVersion.WithKind(kind))}
}

func (w *Workload) template() corev1.PodTemplateSpec {
	template := corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{
			Labels:      map[string]string{"app.kubernetes.io/name": w.Name, "app.kubernetes.io/part-of": w.Namespace},
			Annotations: map[string]string{"prometheus.io/scrape": "true", "prometheus.io/port": "9090"},
		},
		Spec: corev1.PodSpec{ImagePullSecrets: []corev1.LocalObjectReference{{Name: PullSecret}}},
	}
	for i, image := range w.Images {
		template.Spec.Containers = append(template.Spec.Containers, container(fmt.Sprintf("app-%d", i), image, 8080+int32(i)))
	}
	return template
}

// container has the bulk of an ordinary one, which the daemon must read and throw away.
func container(name, image string, port int32) corev1.Container {
	size := corev1.ResourceList{"cpu": resource.MustParse("100m"), "memory": resource.MustParse("128Mi")}
	return corev1.Container{
		Name:            name,
		Image:           image,
		ImagePullPolicy: corev1.PullIfNotPresent,
		Ports:           []corev1.ContainerPort{{Name: name, ContainerPort: port}},
		Resources:       corev1.ResourceRequirements{Requests: size, Limits: size},
		Env: []corev1.EnvVar{
			{Name: "LOG_LEVEL", Value: "info"},
			{Name: "DATABASE_URL", Value: "postgres://database.example.com:5432/orders?sslmode=verify-full"},
			{Name: "OTEL_EXPORTER_OTLP_ENDPOINT", Value: "https://collector.example.com:4317"},
		},
		SecurityContext: &corev1.SecurityContext{AllowPrivilegeEscalation: new(false), RunAsNonRoot: new(true)},
		ReadinessProbe: &corev1.Probe{ProbeHandler: corev1.ProbeHandler{
			HTTPGet: &corev1.HTTPGetAction{Path: "/readyz", Port: intstr.FromInt32(port)},
		}},
	}
}

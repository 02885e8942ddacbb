package cluster

import (
	"context"
	"fmt"
	"hash/fnv"
	"regexp"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"
)

const maxContainers = 3

// A blank stands where objects differ. It is a valid name, label and image.
var blank = regexp.MustCompile(`zz(\w+?)zz`)

func blankFor(name string) string { return "zz" + name + "zz" }

// template is JSON cut at its blanks: text, a blank's name, text and so on.
type template []string

// Templates are objects as a real API server wrote them, with its defaults and managedFields.
// Filling one in is quick enough to serve the largest cluster.
type Templates struct {
	account template
	// By resource, then by the number of containers.
	workloads map[string]*[maxContainers + 1]template
}

// Resources of a workload. An admission is a pod as a webhook sees it, before any node has.
const (
	deployments = "deployments"
	replicaSets = "replicasets"
	pods        = "pods"
	admissions  = "admissions"
)

// Capture makes the templates. It leaves objects behind, so the cluster is of no further use.
func (c *Cluster) Capture(ctx context.Context) (*Templates, error) {
	namespace := blankFor("namespace")
	if err := c.AddTenant(ctx, namespace, []byte("{}")); err != nil {
		return nil, err
	}
	core, apps := c.Client.CoreV1().RESTClient(), c.Client.AppsV1().RESTClient()
	var uids []string
	read := func(client rest.Interface, resource, name string) (template, error) {
		raw, err := client.Get().Namespace(namespace).Resource(resource).Name(name).SetHeader("Accept", "application/json").DoRaw(ctx)
		return cut(strings.NewReplacer(uids...).Replace(strings.TrimSpace(string(raw)))), err
	}
	t := &Templates{workloads: map[string]*[maxContainers + 1]template{deployments: {}, replicaSets: {}, pods: {}, admissions: {}}}
	var err error
	if t.account, err = read(core, "serviceaccounts", "default"); err != nil {
		return nil, err
	}
	w := &Workload{Namespace: namespace, Name: blankFor("name")}
	for count := 1; count <= maxContainers; count++ {
		w.Images = append(w.Images, blankFor(fmt.Sprint("image", count-1)))
		if err := c.AddWorkload(ctx, w); err != nil {
			return nil, err
		}
		pod := w.Pod(0)
		pod.Name = w.replicaSet.Name + "-" + blankFor("replica")
		client := c.Client.CoreV1().Pods(namespace)
		if pod, err = client.Create(ctx, pod, metav1.CreateOptions{FieldManager: "kube-controller-manager"}); err != nil {
			return nil, err
		}
		uids = []string{string(w.replicaSet.OwnerReferences[0].UID), blankFor("deployment"),
			string(w.replicaSet.UID), blankFor("replicaset"), string(pod.UID), blankFor("pod")}
		if t.workloads[admissions][count], err = read(core, pods, pod.Name); err != nil {
			return nil, err
		}
		pod.Status = running(pod)
		if _, err := client.UpdateStatus(ctx, pod, metav1.UpdateOptions{FieldManager: "kubelet"}); err != nil {
			return nil, err
		}
		if t.workloads[pods][count], err = read(core, pods, pod.Name); err != nil {
			return nil, err
		}
		for resource, name := range map[string]string{deployments: w.Name, replicaSets: w.replicaSet.Name} {
			if t.workloads[resource][count], err = read(apps, resource, name); err != nil {
				return nil, err
			}
		}
		if err := c.RemoveWorkload(ctx, w); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// running is the status that a kubelet would report.
func running(pod *corev1.Pod) corev1.PodStatus {
	now := metav1.Now()
	status := corev1.PodStatus{Phase: corev1.PodRunning, HostIP: "192.0.2.10", PodIP: "198.51.100.20", StartTime: &now, QOSClass: pod.Status.QOSClass}
	for _, kind := range []corev1.PodConditionType{
		corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.PodReady, corev1.ContainersReady, corev1.PodScheduled,
	} {
		status.Conditions = append(status.Conditions, corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: now})
	}
	for i, container := range pod.Spec.Containers {
		status.ContainerStatuses = append(status.ContainerStatuses, corev1.ContainerStatus{
			Name: container.Name, Image: container.Image, ImageID: blankFor(fmt.Sprint("id", i)), Ready: true, Started: new(true),
			ContainerID: "containerd://" + strings.Repeat("0123456789abcdef", 4),
			State:       corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: now}},
		})
	}
	return status
}

var resourceVersion = regexp.MustCompile(`"resourceVersion":"\d+"`)

func cut(text string) (t template) {
	text = resourceVersion.ReplaceAllString(text, `"resourceVersion":"`+blankFor("version")+`"`)
	from := 0
	for _, at := range blank.FindAllStringSubmatchIndex(text, -1) {
		t = append(t, text[from:at[0]], text[at[2]:at[3]])
		from = at[1]
	}
	return append(t, text[from:])
}

func (t template) fill(out []byte, w *Workload, replica, version int) []byte {
	for i, part := range t {
		if i%2 == 1 {
			part = w.value(part, replica, version)
		}
		out = append(out, part...)
	}
	return out
}

// object appends one of a workload's stored objects.
func (t *Templates) object(out []byte, resource string, w *Workload, replica, version int) []byte {
	if resource == pods && w.Pinned != nil {
		pinned := *w
		pinned.Images = w.Pinned
		w = &pinned
	}
	return t.workloads[resource][len(w.Images)].fill(out, w, replica, version)
}

func (w *Workload) value(blank string, replica, version int) string {
	switch blank {
	case "namespace":
		return w.Namespace
	case "name":
		return w.Name
	case "replica":
		return fmt.Sprintf("%05d", replica)
	case "version":
		return strconv.Itoa(version)
	case "deployment":
		return w.uid(0)
	case "replicaset":
		return w.uid(1)
	case "pod":
		return w.uid(2 + replica)
	}
	container := int(blank[len(blank)-1] - '0')
	if strings.HasPrefix(blank, "id") {
		return w.ImageIDs[container]
	}
	return w.Images[container]
}

func (w *Workload) uid(object int) string {
	hash := fnv.New64a()
	hash.Write([]byte(w.Namespace + "/" + w.Name))
	sum := hash.Sum64()
	return fmt.Sprintf("%08x-%04x-%04x-8000-%012x", sum>>32, sum>>16&0xffff, sum&0xffff, object)
}

// Admission is the JSON of a new replica, as the API server sends it to a webhook.
func (t *Templates) Admission(w *Workload, replica int) []byte {
	return t.workloads[admissions][len(w.Images)].fill(nil, w, replica, 1)
}

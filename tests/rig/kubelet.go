package rig

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/rig/daemon"
)

// Pod runs a release's containers as plain processes, with the rendered arguments, environment and
// volumes. Only two things differ: a mount path is a temporary folder, and listeners are on loopback.
type Pod struct {
	Spec      corev1.PodSpec
	namespace Namespace
	root      string
}

// Deployment is the release's, as stored.
func (r *Release) Deployment() appsv1.Deployment {
	r.Namespace.t.Helper()
	return Get[appsv1.Deployment](r.Namespace, "apps/v1/deployments/"+r.Name)
}

// Admit is the pod that the API server would store for the release's Deployment.
func (r *Release) Admit() corev1.Pod {
	n := r.Namespace
	n.t.Helper()
	template := r.Deployment().Spec.Template
	pod := corev1.Pod{ObjectMeta: template.ObjectMeta, Spec: template.Spec}
	pod.Name = r.Name
	// Admission reads the priority class from a cache.
	Eventually(n.t, func() error {
		err := n.Do("POST", n.Path("pods?dryRun=All"), pod, &pod)
		if err != nil && !strings.Contains(err.Error(), "no PriorityClass") {
			n.t.Fatal(err)
		}
		return err
	})
	return pod
}

// Schedule admits a pod and fills its volumes.
func (r *Release) Schedule() *Pod {
	n := r.Namespace
	n.t.Helper()
	// Not t.TempDir, whose names are too long for a socket.
	p := &Pod{r.Admit().Spec, n, Must(os.MkdirTemp("", "pod"))}
	n.t.Cleanup(func() { os.RemoveAll(p.root) })

	for _, volume := range p.Spec.Volumes {
		// The kubelet's layout: each top-level name is a link into "..data".
		dir := filepath.Join(p.root, volume.Name)
		check(os.Mkdir(dir, 0o755))
		for path, content := range p.files(volume) {
			Write(dir, "..data/"+path, content)
			top, _, _ := strings.Cut(path, "/")
			if err := os.Symlink("..data/"+top, filepath.Join(dir, top)); !os.IsExist(err) {
				check(err)
			}
		}
	}
	return p
}

// Sync brings the pod's files up to date, as the kubelet does a minute or two after a Secret changes.
func (p *Pod) Sync() {
	for _, volume := range p.Spec.Volumes {
		for path, content := range p.files(volume) {
			Write(filepath.Join(p.root, volume.Name), "..data/"+path, content)
		}
	}
}

func (p *Pod) files(volume corev1.Volume) map[string]string {
	n, files := p.namespace, map[string]string{}
	secret := func(name string) map[string]string {
		data := map[string]string{}
		for key, value := range Get[corev1.Secret](n, "secrets/"+name).Data {
			data[key] = string(value)
		}
		return data
	}
	project := func(data map[string]string, items []corev1.KeyToPath) {
		for _, item := range items {
			if files[item.Path] = data[item.Key]; files[item.Path] == "" {
				n.t.Fatalf("volume %s: no key %s", volume.Name, item.Key)
			}
		}
	}
	switch {
	case volume.Secret != nil:
		return secret(volume.Secret.SecretName)
	case volume.Projected != nil:
		for _, source := range volume.Projected.Sources {
			switch {
			case source.Secret != nil:
				project(secret(source.Secret.Name), source.Secret.Items)
			case source.ConfigMap != nil:
				project(Get[corev1.ConfigMap](n, "configmaps/"+source.ConfigMap.Name).Data, source.ConfigMap.Items)
			case source.ServiceAccountToken != nil:
				files[source.ServiceAccountToken.Path] = n.Token(p.Spec.ServiceAccountName, source.ServiceAccountToken.Audience)
			}
		}
	}
	return files
}

// Container is the named container's spec.
func (p *Pod) Container(name string) corev1.Container {
	all := slices.Concat(p.Spec.InitContainers, p.Spec.Containers)
	return all[slices.IndexFunc(all, func(c corev1.Container) bool { return c.Name == name })]
}

// Localize rewrites the paths in text to where that container's mounts really are.
func (p *Pod) Localize(container, text string) string {
	mounts := slices.Clone(p.Container(container).VolumeMounts)
	slices.SortFunc(mounts, func(a, b corev1.VolumeMount) int { return cmp.Compare(len(b.MountPath), len(a.MountPath)) })
	var pairs []string
	for _, mount := range mounts {
		pairs = append(pairs, mount.MountPath, filepath.Join(p.root, mount.Name))
	}
	return strings.NewReplacer(pairs...).Replace(text)
}

var tcpListener = regexp.MustCompile(`^(--(?:admin-|http-)?listen=).*:\d+$`)

func (p *Pod) env(container string) []string {
	host, port, _ := net.SplitHostPort(p.namespace.Address)
	env := []string{
		"KUBERNETES_SERVICE_HOST=" + host, "KUBERNETES_SERVICE_PORT=" + port,
		// Warming would otherwise look for the charts' own images on Docker Hub.
		"IMGMETA_ALLOW_REGISTRY=127.0.0.1", "HTTPS_PROXY=http://" + FreeAddress(), "NO_PROXY=127.0.0.1",
	}
	for _, variable := range p.Container(container).Env {
		env = append(env, variable.Name+"="+p.Localize(container, variable.Value))
	}
	return env
}

// Start runs a container's arguments with a program in place of its image.
func (p *Pod) Start(container, program string) *Process {
	var args []string
	for _, arg := range p.Container(container).Args {
		// It names a Service, which only a cluster's DNS knows.
		if strings.HasPrefix(arg, "--replicas=") {
			continue
		}
		args = append(args, tcpListener.ReplaceAllString(p.Localize(container, arg), "${1}127.0.0.1:0"))
	}
	return Start(p.namespace.t, p.env(container), program, args...)
}

// Exec runs the CLI as `kubectl exec` would, in the daemon's container.
func (p *Pod) Exec(args ...string) (string, error) {
	command := exec.Command(Daemon(p.namespace.t), args...)
	command.Env = p.env("imgmeta")
	output, err := command.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%w: %s", err, output)
	}
	return string(output), nil
}

// StartDaemon runs the daemon's container until its rendered probes pass.
func (p *Pod) StartDaemon() *Process {
	t, spec := p.namespace.t, p.Container("imgmeta")
	t.Helper()
	running := p.Start(spec.Name, Daemon(t))
	admin := running.Address(t, "admin")
	for _, probe := range []*corev1.Probe{spec.StartupProbe, spec.ReadinessProbe, spec.LivenessProbe} {
		port := spec.Ports[slices.IndexFunc(spec.Ports, func(p corev1.ContainerPort) bool { return p.Name == probe.HTTPGet.Port.StrVal })]
		if flag := fmt.Sprint("--admin-listen=0.0.0.0:", port.ContainerPort); !slices.Contains(spec.Args, flag) {
			t.Fatalf("the probes need %s", flag)
		}
		running.Await(t, func() error {
			_, err := Fetch(http.DefaultClient, "http://"+admin+probe.HTTPGet.Path)
			return err
		})
	}
	return running
}

// Metrics is the Prometheus text that anyone gets.
func (p *Process) Metrics(t *testing.T) string {
	return Must(Fetch(http.DefaultClient, "http://"+p.Address(t, "admin")+"/metrics"))
}

// MetricsWith is what a scraper that sends this token gets.
func (p *Process) MetricsWith(t *testing.T, token string) string {
	request := Must(http.NewRequest("GET", "http://"+p.Address(t, "admin")+"/metrics", nil))
	request.Header.Set("Authorization", "Bearer "+token)
	response := Must(http.DefaultClient.Do(request))
	defer response.Body.Close()
	return string(Must(io.ReadAll(response.Body)))
}

// Fetch gets a URL and expects 200.
func Fetch(client *http.Client, url string) (string, error) {
	return daemon.Fetch(client, url)
}

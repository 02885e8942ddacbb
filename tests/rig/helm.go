package rig

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"
)

// The charts under test.
const (
	LibraryChart = Root + "/helm/library"
	ServiceChart = Root + "/helm/imgmeta"
	WebhookChart = Root + "/examples/webhook/chart"
)

// Helm runs helm with no repositories, and with no cluster unless the arguments name one.
// It names the images that a chart requires, which any other value overrides.
func Helm(t *testing.T, values Map, args ...string) (string, error) {
	t.Helper()
	if slices.Contains([]string{"template", "install", "upgrade"}, args[0]) {
		images := Map{"imgmeta": Map{"image": Map{"repository": "imgmeta"}}}
		if slices.Contains(args, WebhookChart) {
			images["image"] = Map{"repository": "imgmeta-webhook"}
		}
		args = slices.Insert(args, 1, "--values="+Write(t.TempDir(), "images.yaml", JSON(images)))
	}
	if values != nil {
		args = append(args, "--values=-")
	}
	var stderr strings.Builder
	command := exec.Command(Program(t, "helm"), args...)
	command.Env = []string{"HOME=" + t.TempDir()}
	command.Stdin, command.Stderr = strings.NewReader(JSON(values)), &stderr
	output, err := command.Output()
	if err != nil {
		return "", fmt.Errorf("helm %s: %w\n%s%s", args, err, output, &stderr)
	}
	return string(output), nil
}

// Release is an installed chart. Its Deployment, Service and ServiceAccount have its name.
type Release struct {
	Namespace Namespace
	Name      string
	chart     string
	gone      bool
}

// Install installs a chart, until the test ends, under a name of its own.
func (n Namespace) Install(chart string, values Map) *Release {
	n.t.Helper()
	return n.InstallAs(Unique("imgmeta-webhook"), chart, values)
}

// InstallAs is Install with a given name, which must contain the chart's.
func (n Namespace) InstallAs(name, chart string, values Map) *Release {
	n.t.Helper()
	r := &Release{Namespace: n, Name: name, chart: chart}
	r.helm(values, "install", name, chart)
	n.t.Cleanup(r.Uninstall)
	return r
}

// Upgrade replaces all values.
func (r *Release) Upgrade(values Map) {
	r.Namespace.t.Helper()
	r.helm(values, "upgrade", "--reset-values", r.Name, r.chart)
}

// UpgradeTo is Upgrade with another version of the chart.
func (r *Release) UpgradeTo(chart string, values Map) {
	r.Namespace.t.Helper()
	r.chart = chart
	r.Upgrade(values)
}

// Uninstall does nothing the second time.
func (r *Release) Uninstall() {
	r.Namespace.t.Helper()
	if !r.gone {
		r.gone = true
		r.helm(nil, "uninstall", r.Name)
	}
}

// Chart is the path of the chart that was installed last.
func (r *Release) Chart() string { return r.chart }

// GlobalName is the name of the release's objects outside its namespace.
func (r *Release) GlobalName() string {
	return r.Name + "." + r.Namespace.Name
}

func (r *Release) helm(values Map, args ...string) {
	n := r.Namespace
	n.t.Helper()
	args = append(args, "--namespace="+n.Name, "--kubeconfig="+n.Kubeconfig())
	if _, err := Helm(n.t, values, args...); err != nil {
		n.t.Fatal(err)
	}
}

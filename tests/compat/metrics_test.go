package compat

import (
	"errors"
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"imgmeta.example/rig"
	"imgmeta.example/rig/control"
)

// exported checks one row of release/metrics.txt.
func exported(metrics, name, kind string, labels ...string) (err error) {
	if !strings.Contains(metrics, "# TYPE "+name+" "+kind+"\n") {
		return fmt.Errorf("there is no %s %s", kind, name)
	}
	for _, label := range labels {
		key, values, _ := strings.Cut(label, "=")
		for value := range strings.SplitSeq(values, ",") {
			pattern := fmt.Sprintf(`(?m)^%s(_bucket)?\{(.*,)?%s="`, name, key)
			if value != "" {
				pattern += value + `"`
			}
			if !regexp.MustCompile(pattern).MatchString(metrics) {
				err = errors.Join(err, fmt.Errorf("%s has no series with %s=%q", name, key, value))
			}
		}
	}
	return err
}

func serve(t *testing.T, flags ...string) *rig.Process {
	args := []string{"serve", "--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--log-format=json", "--allow-registry=127.0.0.1"}
	return rig.Start(t, nil, rig.Daemon(t), append(args, flags...)...)
}

// The daemon starts a counter for each reason that it can give.
func TestEveryErrorReasonRemains(t *testing.T) {
	metrics := serve(t, "--no-cluster").Metrics(t)
	known := func(reason string) error {
		return exported(metrics, "imgmeta_errors_total", "counter", "reason="+reason)
	}
	for _, row := range rows(t, "reasons.txt") {
		holds(t, known(row[0]))
	}
	breaks(t, known("NEVER_A_REASON"), "NEVER_A_REASON")
}

// pluginWithTokens gives the flags for a plugin that is sent each workload's token.
func pluginWithTokens(t *testing.T, matchImages string) []string {
	flags := rig.FailingPlugin(t, matchImages)
	_, file, _ := strings.Cut(flags[1], "=")
	const attributes = `"tokenAttributes": {"serviceAccountTokenAudience": "registry", "cacheType": "ServiceAccount", "requireServiceAccount": true},`
	config := strings.Replace(string(rig.Must(os.ReadFile(file))), `"matchImages"`, attributes+`"matchImages"`, 1)
	holds(t, os.WriteFile(file, []byte(config), 0o600))
	return flags
}

// A series may appear only on first use, so everything is made to happen once.
func TestEveryMetricIsExported(t *testing.T) {
	dir, registry := t.TempDir(), rig.StartRegistry(t)
	tenant := rig.SharedCluster(t).Namespace(t, rig.Unique("test"))
	registry.PullSecret(tenant)
	image := registry.PushApp("team/app:v1", "/app").Reference
	newer := registry.PushApp("team/app:v2", "/newer")
	tenant.Create("pods", "app", Map{"spec": rig.PodSpec(image, "pull")})
	status := Map{"name": "app", "image": image, "imageID": newer.Pinned(), "state": Map{"running": Map{}}}
	tenant.Must(t, "PATCH", tenant.Path("pods/app/status"), Map{"status": Map{"phase": "Running", "containerStatuses": []Map{status}}}, nil)
	tenant.Must(t, "PATCH", tenant.Path("pods/app"), Map{"metadata": Map{"annotations": Map{"imgmeta/policy": "alphabetical"}}}, nil)
	working := serve(t, append(rig.FailingPlugin(t, registry.Host+"/plugin"),
		"--kubeconfig="+tenant.Kubeconfig(), "--namespace="+tenant.Name,
		"--allow-address="+registry.Host, "--ca-file="+rig.Write(dir, "ca.crt", registry.CA.Cert),
		"--valkey-url=redis://:password@"+rig.StartValkey(t, "password"), "--valkey-timeout=2s",
		"--cache-dir="+t.TempDir(), "--memory-limit=256MiB", "--workload-metrics",
		"--http-listen=127.0.0.1:0", "--admit=pin", "--push-token-file="+rig.Write(dir, "token", "0123456789abcdef0123456789abcdef"),
		"--cache-key-file="+rig.Write(dir, "key", "0123456789abcdefghijklmnopqrstuv"))...)
	get := func(args ...string) error {
		_, err := run(t, nil, append([]string{"get", "--addr=" + working.Address(t, "grpc"), "--namespace=" + tenant.Name}, args...)...)
		return err
	}
	holds(t, get("--pull-secret=pull,absent", image))
	breaks(t, get("--service-account=absent", registry.Host+"/plugin/app:v1"), "false")
	for _, path := range []string{"imgmeta.v1.ImageMetadataService/ResolveDigest", "gatekeeper", "admission", "push/distribution", "other"} {
		rig.Must(http.Post("http://"+working.Address(t, "http")+"/"+path, "application/json", strings.NewReader("{}"))).Body.Close()
	}

	minting := serve(t, append(pluginWithTokens(t, registry.Host), "--kubeconfig="+tenant.Kubeconfig(),
		"--namespace="+tenant.Name, "--service-account-tokens", "--allow-address="+registry.Host)...)

	holds(t, control.WriteKubeconfig(dir+"/kubeconfig", rig.FreeAddress(), rig.NewCA()))
	cutOff := serve(t, "--kubeconfig="+dir+"/kubeconfig")

	var metrics string
	working.Await(t, func() (err error) {
		metrics = working.Metrics(t) + minting.Metrics(t) + cutOff.Metrics(t)
		for _, row := range rows(t, "metrics.txt") {
			err = errors.Join(err, exported(metrics, row[0], row[1], row[2:]...))
		}
		return err
	})
	breaks(t, exported(metrics, "imgmeta_never", "gauge"), "imgmeta_never")
	breaks(t, exported(metrics, "imgmeta_tasks", "counter"), "imgmeta_tasks")
	breaks(t, exported(metrics, "imgmeta_bindings", "gauge", "never"), "never")
}

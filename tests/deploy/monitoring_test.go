package deploy

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"imgmeta.example/client/imgmeta"
	"imgmeta.example/rig"
)

func promtool(t *testing.T, args ...string) {
	t.Helper()
	if output, err := exec.Command(rig.Program(t, "promtool"), args...).CombinedOutput(); err != nil {
		t.Fatalf("promtool %s: %v\n%s", args, err, output)
	}
}

func TestAlertsFireWhenTheyShouldAndOnlyThen(t *testing.T) {
	promtool(t, "test", "rules", "testdata/alerts.yaml")
}

// The operator is not run: its kinds are only registered, so that the objects install.
func TestQueriesNameWhatTheDaemonExports(t *testing.T) {
	registry := rig.StartRegistry(t)
	home, tenant := newNamespace(t), newTenant(t, registry)
	home.DefineKinds(t, "monitoring.coreos.com", "PodMonitor", "PrometheusRule")
	home.Secret("valkey", Map{"password": "open sesame"})
	on := Map{"enabled": true}
	release, _ := installSidecar(home, registry.Values(Map{
		"namespaces":  []string{tenant.Name},
		"memoryLimit": "256MiB",
		"monitoring":  Map{"podMonitor": on, "alerts": on, "dashboard": on, "workloads": on},
		"valkey":      Map{"url": "redis://" + rig.StartValkey(t, "open sesame"), "passwordSecret": "valkey"},
		"extraArgs":   rig.FailingPlugin(t, registry.Host+"/plugin"),
	}))
	name := release.Name + "-imgmeta"

	monitor := rig.Get[struct {
		Spec struct {
			Selector            struct{ MatchLabels map[string]string }
			PodMetricsEndpoints []struct {
				Port          string
				Authorization struct{ Credentials corev1.SecretKeySelector }
			}
		}
	}](home, "monitoring.coreos.com/v1/podmonitors/"+name).Spec
	admitted := release.Admit()
	equal(t, monitor.PodMetricsEndpoints[0].Port, admitted.Spec.InitContainers[0].Ports[0].Name)
	const instance = "app.kubernetes.io/instance"
	equal(t, monitor.Selector.MatchLabels, map[string]string{instance: admitted.Labels[instance]})

	credentials := monitor.PodMetricsEndpoints[0].Authorization.Credentials
	token := string(rig.Get[corev1.Secret](home, "secrets/"+credentials.Name).Data[credentials.Key])

	rules := rig.Get[struct{ Spec Map }](home, "monitoring.coreos.com/v1/prometheusrules/"+name).Spec
	var dashboard Map
	succeeds(t, json.Unmarshal([]byte(rig.Get[corev1.ConfigMap](home, "configmaps/"+name+"-dashboard").Data["imgmeta.json"]), &dashboard))
	alerts, panels := collect(rules, "expr"), collect(dashboard, "expr")
	if len(alerts) == 0 || len(panels) == 0 {
		t.Fatalf("found %d alerts and %d panel queries", len(alerts), len(panels))
	}
	// As recording rules, the dashboard's queries get parsed too.
	var recorded []Map
	for i, query := range panels {
		recorded = append(recorded, Map{"record": fmt.Sprint("panel", i), "expr": strings.ReplaceAll(query, "$__rate_interval", "1m")})
	}
	rules["groups"] = append(rules["groups"].([]any), Map{"name": "dashboard", "rules": recorded})
	promtool(t, "check", "rules", rig.Write(t.TempDir(), "rules.yaml", rig.JSON(rules)))

	// A series may appear only on first use, so everything is made to happen once.
	pod := release.Schedule()
	daemon := pod.StartDaemon()
	client := sidecarClient(t, pod)
	asked := podOf(tenant, registry.PushApp("team/app:v1", "/app").Reference, "pull")
	succeeds(t, lookUp(t, client, asked))
	succeeds(t, lookUp(t, client, asked))
	failsWith(t, lookUp(t, client, podOf(tenant, registry.Host+"/plugin/app:v1")), imgmeta.ErrProviderFailed)
	t.Run("real output raises the alerts on workloads", func(t *testing.T) { alertsOnWorkloads(t, registry, tenant, daemon, token) })
	registry.Kill()
	asked.Spec.Containers[0].ImagePullPolicy = corev1.PullAlways
	succeeds(t, lookUp(t, client, asked))

	daemon.Await(t, func() error {
		metrics := daemon.MetricsWith(t, token)
		for _, query := range slices.Concat(alerts, panels, collect(dashboard["templating"], "query")) {
			if err := exported(query, metrics); err != nil {
				return fmt.Errorf("%w, in %s", err, query)
			}
		}
		return nil
	})

	open := daemon.Metrics(t)
	succeeds(t, exported(`imgmeta_lookups_total{result=~"hit|miss"}`, open))
	for _, hidden := range []string{registry.Host, tenant.Name, "imgmeta_tasks"} {
		equal(t, strings.Contains(open, hidden), false)
	}
	lintMetrics(t, open)
}

func lintMetrics(t *testing.T, metrics string) {
	t.Helper()
	lint := exec.Command(rig.Program(t, "promtool"), "check", "metrics")
	lint.Stdin = strings.NewReader(metrics)
	if output, err := lint.CombinedOutput(); err != nil {
		t.Errorf("promtool check metrics: %v\n%s", err, output)
	}
}

// alertsOnWorkloads has promtool evaluate the rules over one scrape, repeated for longer than any rule waits.
func alertsOnWorkloads(t *testing.T, registry *rig.Registry, tenant rig.Namespace, daemon *rig.Process, token string) {
	moved, current := registry.PushApp("team/web:1.0.0", "/old"), registry.PushApp("team/web:1.0.0", "/new")
	registry.PushApp("team/web:1.0.1", "/newer")
	deleted := rig.Image{Reference: registry.Host + "/team/web:0.9.0", Digest: moved.Digest}
	for name, image := range map[string]rig.Image{"current": current, "drifted": moved, "deleted": deleted} {
		pod := podOf(tenant, image.Reference, "pull")
		pod.Name, pod.Annotations = name, map[string]string{"imgmeta/policy": "semver:~1.0"}
		tenant.Must(t, "POST", tenant.Path("pods"), pod, nil)
		tenant.Must(t, "PATCH", tenant.Path("pods/"+name+"/status"), Map{"status": corev1.PodStatus{
			Phase: corev1.PodRunning,
			ContainerStatuses: []corev1.ContainerStatus{{
				Name: "app", Image: image.Reference, ImageID: registry.Host + "/team/web@" + image.Digest,
				State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}},
			}},
		}}, nil)
	}
	var metrics string
	daemon.Await(t, func() error {
		metrics = daemon.MetricsWith(t, token)
		for _, pattern := range []string{`status="ready"`, `reason="IMAGE_NOT_FOUND"`, `drifted="true"`, `drifted="false"`, `tag="1.0.1"`} {
			if !regexp.MustCompile(`(?m)^imgmeta_workload_.*` + pattern).MatchString(metrics) {
				return fmt.Errorf("no series has %s:\n%s", pattern, metrics)
			}
		}
		return nil
	})
	lintMetrics(t, metrics)

	var series []Map
	for _, sample := range regexp.MustCompile(`(?m)^(imgmeta_workload_.*) (\S+)$`).FindAllStringSubmatch(metrics, -1) {
		series = append(series, Map{"series": sample[1], "values": sample[2] + "x70"})
	}
	promtool(t, "test", "rules", rig.Write(t.TempDir(), "test.yaml", rig.JSON(Map{
		"rule_files": []string{rig.Must(filepath.Abs(rig.LibraryChart + "/files/alerts.yaml"))},
		"tests": []Map{{"interval": "1m", "input_series": series, "promql_expr_test": []Map{{
			"expr": `count by (alertname, workload) (ALERTS{alertstate="firing"})`, "eval_time": "70m",
			"exp_samples": []Map{
				{"labels": `{alertname="ImgmetaImageUnpullable",workload="deleted"}`, "value": 1},
				{"labels": `{alertname="ImgmetaImageDrifted",workload="drifted"}`, "value": 1},
			},
		}}}},
	})))
}

// collect finds the strings under a key, at any depth.
func collect(value any, key string) (found []string) {
	switch value := value.(type) {
	case Map:
		if text, ok := value[key].(string); ok {
			found = append(found, text)
		}
		for _, child := range value {
			found = append(found, collect(child, key)...)
		}
	case []any:
		for _, child := range value {
			found = append(found, collect(child, key)...)
		}
	}
	return found
}

var (
	selector = regexp.MustCompile(`(imgmeta_\w+)(\{[^}]*\})?`)
	matcher  = regexp.MustCompile(`(\w+)=~?"([^"]*)"`)
	grouping = regexp.MustCompile(`by \(([^)]*)\)`)
	// Prometheus adds these when it scrapes.
	targetLabels = []string{"namespace", "job", "instance"}
)

// exported checks a query's metrics, and the labels and values that it matches or groups by.
func exported(query, metrics string) error {
	selectors := selector.FindAllStringSubmatch(query, -1)
	// alertsOnUnreachable holds the API server's own metrics against its real output.
	if len(selectors) == 0 && query != "prometheus" && !strings.Contains(query, "apiserver_") {
		return fmt.Errorf("no metric is named")
	}
	for _, s := range selectors {
		patterns := []string{`[{ ]`}
		require := func(label, value string) {
			if !slices.Contains(targetLabels, label) {
				patterns = append(patterns, fmt.Sprintf(`\{(.*,)?%s="%s"`, label, value))
			}
		}
		for _, m := range matcher.FindAllStringSubmatch(s[2], -1) {
			for value := range strings.SplitSeq(m[2], "|") {
				// A variable of the dashboard may stand for anything.
				if strings.HasPrefix(value, "$") {
					value = ".*"
				}
				require(m[1], value)
			}
		}
		for _, g := range grouping.FindAllStringSubmatch(query, -1) {
			for label := range strings.SplitSeq(g[1], ", ") {
				require(label, ".*")
			}
		}
		for _, pattern := range patterns {
			if !regexp.MustCompile("(?m)^" + s[1] + pattern).MatchString(metrics) {
				return fmt.Errorf("the daemon exports no %s%s", s[1], pattern)
			}
		}
	}
	return nil
}

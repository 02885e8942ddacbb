package scenario

import (
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
)

const (
	tagInUse  = "1.4.0"
	newestTag = "1.9.0"

	updateManifest = `apiVersion: apps/v1
kind: Deployment
metadata: {name: app-%d}
spec:
  template:
    spec:
      containers:
        - name: app
          image: %s:%s # a comment
`

	// The least that a script can do: it asks once for each repository, checks no platform and edits no file.
	craneLoop = `set -euo pipefail
grep -rho 'image: [^ ]*' . | sed 's/^image: //; s/:[^:]*$//' | sort -u | while read -r repository; do
  tag=$(crane ls "$repository" | grep -E '^1\.[0-9]+\.[0-9]+$' | sort -V | tail -1)
  echo "$repository:$tag@$(crane digest "$repository:$tag")"
done`
)

// updateTraffic counts what a run asked of the registry.
type updateTraffic struct {
	sync.Mutex
	lists  int64
	served map[string]bool
}

// Update measures `imgmeta update` beside a loop over crane.
func Update(r *bench.Run, table *report.Table) {
	table.Note = "Each repository has 33 tags for two platforms, and each request takes 50 ms. " +
		"The peer runs `crane ls` and `crane digest` once for each repository, one after another, and edits nothing."

	traffic := &updateTraffic{served: map[string]bool{}}
	server := r.Registry(registry.Options{Delay: 50 * time.Millisecond, Intercept: traffic.note})
	repositories, files := r.Size(200), r.Size(1000)
	var losers, want []string
	for i := range repositories {
		name := fmt.Sprintf("apps/update-%03d", i)
		for _, tag := range updateTags() {
			image := server.Push(registry.Build(name, tag, 0))
			if tag == newestTag {
				want = append(want, image.Reference(server.Host)+"@"+image.Digest)
			} else {
				losers = append(losers, image.ConfigDigest)
			}
		}
	}

	tree, login := bench.Must(os.MkdirTemp(r.Dir, "tree-")), bench.Must(os.MkdirTemp(r.Dir, "docker-"))
	bench.Check(os.WriteFile(filepath.Join(login, "config.json"), registry.DockerConfig(server.Host, tenant(0)), 0o600))
	file := func(i int) string { return filepath.Join(tree, fmt.Sprintf("app-%d.yaml", i)) }
	content := func(i int, tag string) string {
		return fmt.Sprintf(updateManifest, i, fmt.Sprintf("%s/apps/update-%03d", server.Host, i%repositories), tag)
	}
	for i := range files {
		bench.Check(os.WriteFile(file(i), []byte(content(i, tagInUse)), 0o644))
	}
	run := func(argv ...string) (output string, took time.Duration, requests int64) {
		command := exec.CommandContext(r.Ctx, argv[0], argv[1:]...)
		command.Dir, command.Env = tree, append(os.Environ(), "DOCKER_CONFIG="+login)
		command.Stderr = os.Stderr
		before := server.Traffic()
		took = timed(func() { output = string(bench.Must(command.Output())) })
		return output, took, server.Traffic().Since(before).Requests
	}

	_, ours, ourRequests := run(r.Binary, "update", ".", "--write", "--plain-http", server.Host)
	for i := range files {
		if got := string(bench.Must(os.ReadFile(file(i)))); got != content(i, newestTag) {
			bench.Check(fmt.Errorf("%s is now:\n%s", file(i), got))
		}
	}
	lists, wasted := traffic.count(losers)

	picked, peer, peerRequests := run("bash", "-c", craneLoop)
	if picked != strings.Join(want, "\n")+"\n" {
		bench.Check(fmt.Errorf("crane picked other images:\n%s", picked))
	}

	speedUp := float64(peer) / float64(ours)
	table.Add(
		report.Row{
			Measure:  fmt.Sprintf("%s files with %s repositories", report.Count(files), report.Count(repositories)),
			Measured: report.Time(ours), Peer: report.Time(peer),
		},
		report.Row{Measure: "Times as fast", Measured: report.Times(speedUp), Target: report.AtLeast(speedUp, 10, "×")},
		report.Row{Measure: "Requests", Measured: report.Count(ourRequests), Peer: report.Count(peerRequests)},
		report.Row{Measure: "Tag lists", Measured: report.Count(lists), Target: report.Exactly(lists, int64(repositories))},
		report.Row{Measure: "Tags that did not win, whose config was read", Measured: report.Count(wasted), Target: report.Exactly(wasted, 0)},
	)
}

func updateTags() []string {
	tags := []string{"latest", "0.9.0", "2.0.0"}
	for minor := range 10 {
		tags = append(tags, fmt.Sprintf("1.%d", minor), fmt.Sprintf("1.%d.0", minor), fmt.Sprintf("1.%d.0-alpine", minor))
	}
	return tags
}

// note answers no request. One without a token only fetches the challenge, and is not counted.
func (t *updateTraffic) note(_ http.ResponseWriter, request *http.Request) bool {
	t.Lock()
	defer t.Unlock()
	if strings.HasPrefix(request.Header.Get("Authorization"), "Bearer ") {
		if strings.HasSuffix(request.URL.Path, "/tags/list") {
			t.lists++
		}
		t.served[path.Base(request.URL.Path)] = true
	}
	return false
}

// count returns the tag lists so far, and how many of configs were read.
func (t *updateTraffic) count(configs []string) (lists, read int64) {
	t.Lock()
	defer t.Unlock()
	for _, digest := range configs {
		if t.served[digest] {
			read++
		}
	}
	return t.lists, read
}

// Package node compares the daemon's answers with what a real node does. scripts/node/test runs it.
package node

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"imgmeta.example/nodetests/rig"
)

const (
	recordings     = "testdata/answers.jsonl"
	recordedSeeds  = 20
	reloadPatience = 30 * time.Second
)

var (
	generated = flag.Int("generated", recordedSeeds, "how many cases to generate")
	firstSeed = flag.Int("seed", 1, "the seed of the first generated case; each further case takes the next")
	record    = flag.Bool("record", false, "write the node's answers to "+recordings)
)

type testCase struct {
	name  string
	build func(*scene)

	// caveat must be on the daemon's answer. A case of the table has no other.
	caveat string
	// unknowable marks a case that turns on what the daemon cannot see: the node's store, platform or runtime.
	// This node then does other than the daemon says, and the caveat or refusal must warn of it.
	unknowable bool
	// refusal is the daemon's reason, a colon, and words of its message.
	refusal string
}

type recording struct {
	Case string  `json:"case"`
	Node outcome `json:"node"`
}

func TestTheDaemonAnswersAsTheNode(t *testing.T) {
	cases := slices.Concat(loginCases, mirrorCases, indexCases, jsonCases, descriptorCases, unrunnableCases, podCases, heldCases,
		userCases, processCases, storeCases, failingMirrorCases, twinCases)
	inTable := len(cases)
	for seed := range *generated {
		cases = append(cases, generate(*firstSeed+seed))
	}
	w := newWorld(t, cases)
	t.Run("case", func(t *testing.T) {
		for i, c := range cases {
			t.Run(c.name, func(t *testing.T) {
				t.Parallel()
				s := w.scenes[i]
				node, daemon := w.play(t, c, s)
				defer func() {
					if t.Failed() {
						t.Logf("\nnode:   %v %s\ndaemon: %v %v %s\n%s", node, node.message, daemon, daemon.caveats, daemon.message,
							strings.Join(s.notes, "\n"))
					}
				}()
				if i < inTable {
					w.count("table", judgeListed(t, c, node, daemon))
				} else {
					w.count("generated", judgeGenerated(t, s, node, daemon))
				}
			})
		}
	})
	for _, verdict := range slices.Sorted(maps.Keys(w.counts)) {
		fmt.Printf("%5d %s\n", w.counts[verdict], verdict)
	}
	if *record {
		w.save(t, cases)
	}
}

func agreement(node outcome) string {
	if node.failed() {
		return "agree that it cannot run"
	}
	return "agree on what runs"
}

func judgeListed(t *testing.T, c testCase, node, daemon outcome) string {
	if got := strings.Join(daemon.caveats, " "); got != c.caveat {
		t.Errorf("the caveats are %q, want %q", got, c.caveat)
	}
	if reason, words, _ := strings.Cut(c.refusal, ": "); daemon.Failure != reason || !strings.Contains(daemon.message, words) {
		t.Errorf("want the refusal %q", c.refusal)
	}
	switch {
	case node.agrees(daemon) == c.unknowable:
		t.Errorf("agreement is %v, want %v", c.unknowable, !c.unknowable)
	case t.Failed():
	case c.unknowable:
		return "turn on the node's own state, and say so"
	default:
		return agreement(node)
	}
	return "DISAGREE"
}

// A caveat excuses a description of what this node fails to run. Only a mirror that serves the node and not the daemon
// excuses describing something else than what ran.
func judgeGenerated(t *testing.T, s *scene, node, daemon outcome) string {
	// The daemon learns the challenge from the API root, and so has a login ready that the node is never asked for.
	for _, mirror := range s.failingMirrors {
		delete(node.Logins, mirror)
		delete(daemon.Logins, mirror)
	}
	sameLogins := maps.EqualFunc(node.Logins, daemon.Logins, slices.Equal)
	switch {
	case node.agrees(daemon):
		return agreement(node)
	case s.hidesMirror && slices.Contains(daemon.caveats, mirrorUnread):
		return "differ by a mirror that fails only for the daemon, with the caveat " + mirrorUnread
	case s.hidesMirror && daemon.failed():
		return "are refused, behind a mirror that fails only for the daemon"
	case node.failed() && !daemon.failed() && len(daemon.caveats) > 0:
		return "fail on the node, with the caveat " + daemon.caveats[0]
	case !node.failed() && daemon.Failure == "NOT_AN_IMAGE" && sameLogins:
		t.Log(daemon.message)
		return "run on the node, and are refused as " + daemon.Failure
	case node.failed() && daemon.failed() && loginsWithin(daemon, node):
		// The node tries every login on an image that is broken. The daemon stops at the first that reads it.
		return "agree that it cannot run, and the daemon sent fewer logins"
	case node.failed() && daemon.failed() && strings.Contains(daemon.message, "404 Not Found") && loginsWithin(node, daemon):
		// The node met another fault first, or never fetched that piece. The daemon asked the next host for it, as the node would have.
		return "agree that it cannot run, and the daemon looked further for a missing piece"
	}
	t.Error("a silent disagreement")
	return "DISAGREE"
}

func loginsWithin(inner, outer outcome) bool {
	for host, logins := range inner.Logins {
		if all := outer.Logins[host]; len(all) < len(logins) || !slices.Equal(logins, all[:len(logins)]) {
			return false
		}
	}
	return true
}

type world struct {
	node   *rig.Node // nil where recorded answers stand in
	daemon daemon
	scenes []*scene

	mu      sync.Mutex
	answers map[string]outcome
	counts  map[string]int
}

func newWorld(t *testing.T, cases []testCase) *world {
	w := &world{answers: map[string]outcome{}, counts: map[string]int{}}
	for line := range bytes.Lines(read(t, recordings)) {
		var recorded recording
		if err := json.Unmarshal(line, &recorded); err != nil {
			t.Fatal(err)
		}
		w.answers[recorded.Case] = recorded.Node
	}
	dir := t.TempDir()
	if rig.IsUp() {
		w.node = rig.Connect(t)
		dir = w.node.Dir
	} else {
		fmt.Println("No node is running. Comparing with its recorded answers.")
	}
	hostsDir := filepath.Join(dir, "certs.d")
	var secrets []rig.Object
	for i, c := range cases {
		s := newScene(t, i, hostsDir)
		c.build(s)
		w.scenes, secrets = append(w.scenes, s), append(secrets, s.secrets...)
	}
	if w.node == nil {
		w.daemon = startDaemon(t, secretServer(t, secrets), hostsDir)
		return w
	}
	w.daemon = startDaemon(t, filepath.Join(dir, "kubeconfig"), hostsDir)
	// Unpacks the layer that all images share, for which the first pods would otherwise contend.
	if ran := w.node.Run(t, "default", rig.Pod(rig.NewRegistry(t).Push(repository, plain("first")))); ran.Failure != "" {
		t.Fatalf("the node cannot run a plain image: %+v", ran)
	}
	return w
}

func (w *world) play(t *testing.T, c testCase, s *scene) (node, daemon outcome) {
	if w.node != nil {
		for _, secret := range s.secrets {
			w.node.Create(t, "/api/v1/namespaces/default/secrets", secret)
		}
	}
	if s.earlier != nil {
		// Warming may have read the earlier pod's tag, and that answer is good for --ttl. So ask as a policy does.
		s.flags = append(s.flags, "--max-age=0s")
		if w.node != nil {
			if ran := w.node.Run(t, "default", s.earlier); ran.Failure != "" {
				t.Fatalf("the earlier pod failed: %+v", ran)
			}
		}
		s.change()
	}
	node = w.askNode(t, c, s)
	daemon = s.predicted(w.daemon.resolve(t, s.pod, s.flags...))
	for end := time.Now().Add(reloadPatience); s.awaitsReload && !node.agrees(daemon) && time.Now().Before(end); {
		time.Sleep(200 * time.Millisecond)
		daemon = s.predicted(w.daemon.resolve(t, s.pod))
	}
	return node, daemon
}

func (w *world) askNode(t *testing.T, c testCase, s *scene) outcome {
	w.mu.Lock()
	recorded, isRecorded := w.answers[c.name]
	w.mu.Unlock()
	if w.node == nil {
		if !isRecorded {
			t.Fatal("no answer is recorded for this case; it needs a node")
		}
		return recorded
	}
	live := s.observed(w.node.Run(t, "default", s.pod))
	if *record {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.answers[c.name] = live
	} else if (isRecorded || s.notes == nil) && !recorded.agrees(live) {
		t.Errorf("the recorded answer is %v; run scripts/node/test -record", recorded)
	}
	return live
}

func (w *world) count(group, verdict string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.counts[group+": "+verdict]++
}

func (w *world) save(t *testing.T, cases []testCase) {
	maps.DeleteFunc(w.answers, func(name string, _ outcome) bool {
		return !slices.ContainsFunc(cases, func(c testCase) bool { return c.name == name })
	})
	var lines bytes.Buffer
	for _, name := range slices.Sorted(maps.Keys(w.answers)) {
		if err := json.NewEncoder(&lines).Encode(recording{name, w.answers[name]}); err != nil {
			t.Fatal(err)
		}
	}
	if err := os.WriteFile(recordings, lines.Bytes(), 0o644); err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, file string) []byte {
	data, err := os.ReadFile(file)
	if err != nil {
		t.Fatal(err)
	}
	return data
}

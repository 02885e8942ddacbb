package node

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"imgmeta.example/nodetests/rig"
)

const repository = "team/app:1"

// A scene is everything that one case puts before the node and the daemon.
type scene struct {
	t        *testing.T
	id       int
	hostsDir string

	origin  *rig.Registry
	hosts   map[string]*rig.Registry
	pushed  []string // digests, in order
	secrets []rig.Object
	pod     rig.Object

	// If set, the node runs earlier first, and then change is made.
	earlier rig.Object
	change  func()
	// The daemon notices a changed hosts.toml only after a moment.
	awaitsReload bool
	// A mirror fails for the daemon and not for the node.
	hidesMirror bool
	// The names of the mirrors that fail every request for a manifest, before they ask for a login.
	failingMirrors []string
	// For `imgmeta pod`.
	flags []string

	notes []string // what the generator chose
}

func newScene(t *testing.T, id int, hostsDir string) *scene {
	s := &scene{t: t, id: id, hostsDir: hostsDir, hosts: map[string]*rig.Registry{}}
	s.origin = s.host("origin")
	s.pod = rig.Pod(s.origin.Host + "/" + repository)
	return s
}

func (s *scene) host(name string) *rig.Registry {
	if s.hosts[name] == nil {
		s.hosts[name] = rig.NewRegistry(s.t)
	}
	return s.hosts[name]
}

func (s *scene) pushTo(host *rig.Registry, content rig.Content) {
	s.pushAs(host, repository, content)
}

func (s *scene) pushAs(host *rig.Registry, name string, content rig.Content) string {
	s.pushed = append(s.pushed, content.Digest())
	return host.Push(name, content)
}

func (s *scene) push(content rig.Content) { s.pushTo(s.origin, content) }

// pushConfig pushes a lone image whose config file has these members after its platform and rootfs.
func (s *scene) pushConfig(members ...string) {
	image := rig.NewImage("")
	image.Members = members
	s.push(image.Manifest())
}

// nameOf gives a digest a name that is the same in every run.
func (s *scene) nameOf(digest string) string {
	for i, pushed := range s.pushed {
		if pushed == digest {
			return fmt.Sprintf("push %d", i+1)
		}
	}
	return digest
}

func (s *scene) set(field string, value any) { rig.Container(s.pod)[field] = value }

func (s *scene) pin(digest string) { s.set("image", s.origin.Host+"/"+repository+"@"+digest) }

func (s *scene) secret(key string, login rig.Login) rig.Object {
	name := fmt.Sprintf("pull-%d-%d", s.id, len(s.secrets))
	secret := rig.PullSecret(name, key, login)
	s.secrets = append(s.secrets, secret)
	listed, _ := rig.Spec(s.pod)["imagePullSecrets"].([]rig.Object)
	rig.Spec(s.pod)["imagePullSecrets"] = append(listed, rig.Object{"name": name})
	return secret
}

func (s *scene) hostsFile(registry string, lines ...string) {
	folder := filepath.Join(s.hostsDir, registry)
	if err := os.MkdirAll(folder, 0o755); err != nil {
		panic(err)
	}
	// Renamed into place, so that the daemon never reads half of it.
	draft := filepath.Join(s.hostsDir, "..", fmt.Sprint("hosts-", s.id))
	if err := os.WriteFile(draft, []byte(strings.Join(lines, "\n")+"\n"), 0o644); err != nil {
		panic(err)
	}
	if err := os.Rename(draft, filepath.Join(folder, "hosts.toml")); err != nil {
		panic(err)
	}
}

func (s *scene) mirrors(sections ...string) {
	s.hostsFile(s.origin.Host, append([]string{server(s.origin)}, sections...)...)
}

func server(host *rig.Registry) string { return fmt.Sprintf(`server = "http://%s"`, host.Host) }

func section(mirror *rig.Registry, lines ...string) string {
	return strings.Join(append([]string{fmt.Sprintf(`[host."http://%s"]`, mirror.Host)}, lines...), "\n")
}

// marked is an image that tells by its argv and user which one ran.
func marked(word, user string) *rig.Image {
	return rig.NewImage(fmt.Sprintf(`{"Entrypoint":["/app",%q],"User":%q}`, word, user))
}

func on(platform, word string) *rig.Image {
	image := marked(word, "1000")
	image.Platform = platform
	return image
}

func plain(word string) rig.Content { return marked(word, "1000").Manifest() }

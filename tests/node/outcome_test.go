package node

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"imgmeta.example/nodetests/rig"
)

// An outcome is what the node did, or what the daemon says that it will do, in terms that are the same in every run.
type outcome struct {
	Failure string                 `json:"failure,omitempty"`
	Digest  string                 `json:"digest,omitempty"`
	Argv    []string               `json:"argv,omitempty"`
	UID     string                 `json:"uid,omitempty"`
	GID     string                 `json:"gid,omitempty"`
	Env     map[string]string      `json:"env,omitempty"`
	Dir     string                 `json:"dir,omitempty"`
	Logins  map[string][]rig.Login `json:"logins,omitempty"`

	message string
	caveats []string
}

func (o outcome) String() string {
	text, _ := json.Marshal(o)
	return string(text)
}

func (o outcome) failed() bool { return o.Failure != "" }

// agrees ignores the reason for a failure, since the two sides have different words for it.
func (o outcome) agrees(other outcome) bool {
	if o.failed() && other.failed() {
		// Without a sandbox, the node asks no registry.
		if o.Failure == rig.NoSandbox || other.Failure == rig.NoSandbox {
			return true
		}
		o.Failure = other.Failure
	}
	return o.String() == other.String()
}

func (s *scene) logins(agent string) map[string][]rig.Login {
	logins := map[string][]rig.Login{}
	for name, host := range s.hosts {
		if sent := host.Logins(agent); len(sent) > 0 {
			logins[name] = sent
		}
	}
	return logins
}

func (s *scene) observed(ran rig.Ran) outcome {
	return outcome{Failure: ran.Failure, Digest: s.nameOf(ran.Digest), Argv: ran.Argv, UID: ran.UID, GID: ran.GID,
		Env: variables(ran.Env), Dir: ran.Dir, Logins: s.logins("containerd"), message: ran.Message}
}

// predicted reads the daemon's answer as its documentation tells a caller to.
func (s *scene) predicted(answer resolvedPod) outcome {
	o := outcome{Logins: s.logins("imgmeta")}
	for _, image := range slices.Concat(answer.Volumes, answer.Containers) {
		for _, caveat := range image.Provenance.Caveats {
			o.caveats = append(o.caveats, caveat.Reason)
		}
		if image.Failure != nil {
			o.Failure, o.message = image.Failure.Reason, image.Failure.Message
			return o
		}
	}
	container := answer.Containers[0]
	_, digest, _ := strings.Cut(container.PinnedReference, "@")
	o.Digest = s.nameOf(digest)

	var own []string
	listed, _ := rig.Container(s.pod)["env"].([]rig.Object)
	for _, variable := range listed {
		own = append(own, variable["name"].(string)+"="+variable["value"].(string))
	}
	o.Env = variables(slices.Concat(container.Config.Env, own))
	for _, word := range container.Command {
		o.Argv = append(o.Argv, expand(word, variables(own)))
	}
	if container.UID != nil {
		o.UID = strconv.Itoa(*container.UID)
	} else if container.UIDInPasswd {
		user, _, _ := strings.Cut(container.Config.User, ":")
		o.UID = map[string]string{"root": "0", rig.NamedUser: rig.NamedUID}[user]
	}
	o.GID = s.group(o.UID)
	ownDir, _ := rig.Container(s.pod)["workingDir"].(string)
	o.Dir = path.Clean(cmp.Or(ownDir, container.Config.WorkingDir, "/"))
	return o
}

// group is runAsGroup, or else the user's in /etc/passwd, or else 0.
func (s *scene) group(uid string) string {
	for _, holder := range []rig.Object{rig.Container(s.pod), rig.Spec(s.pod)} {
		if context, _ := holder["securityContext"].(rig.Object); context["runAsGroup"] != nil {
			return fmt.Sprint(context["runAsGroup"])
		}
	}
	if uid == rig.NamedUID {
		return rig.NamedUID
	}
	return "0"
}

// variables leaves out those that the node adds to every container.
func variables(env []string) map[string]string {
	values := map[string]string{}
	for _, entry := range env {
		name, value, isSet := strings.Cut(entry, "=")
		if isSet && !slices.Contains([]string{"PATH", "HOME", "HOSTNAME"}, name) && !strings.HasPrefix(name, "KUBERNETES_") {
			values[name] = value
		}
	}
	return values
}

var reference = regexp.MustCompile(`\$\$|\$\([^)]*\)`)

// expand is what the kubelet does to a word of `command`.
func expand(word string, values map[string]string) string {
	return reference.ReplaceAllStringFunc(word, func(found string) string {
		if found == "$$" {
			return "$"
		}
		if value, ok := values[found[2:len(found)-1]]; ok {
			return value
		}
		return found
	})
}

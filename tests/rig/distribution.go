package rig

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"
)

const (
	user, password = "alice", "alice-password"
	htpasswd       = "alice:$2b$04$abcdefghijklmnopqrstuuUjZTeDDwje0UmqCY0iGhdozEfNTDyA6"

	manifestType = "application/vnd.oci.image.manifest.v1+json"
	indexType    = "application/vnd.oci.image.index.v1+json"
)

// Registry is CNCF distribution with TLS. Every image in it is private.
type Registry struct {
	*Process
	Host string
	CA   *Certificate
	// Created is the build time of the images that are pushed next.
	Created time.Time
	t       *testing.T
}

// StartRegistry runs one until the test ends.
func StartRegistry(t *testing.T) *Registry {
	t.Helper()
	return startRegistry(t, Map{"inmemory": Map{}})
}

// StartRegistryOnDisk is for large blobs, which distribution's store in memory copies again and again.
func StartRegistryOnDisk(t *testing.T) *Registry {
	t.Helper()
	return startRegistry(t, Map{"filesystem": Map{"rootdirectory": t.TempDir()}})
}

func startRegistry(t *testing.T, storage Map) *Registry {
	t.Helper()
	r := &Registry{Host: FreeAddress(), CA: NewCA(), Created: time.Date(2020, 1, 1, 0, 0, 0, 0, time.UTC), t: t}
	dir, serving := t.TempDir(), r.CA.Issue("registry")
	r.Process = Start(t, nil, Program(t, "docker-registry"), "serve", Write(dir, "config.yml", JSON(Map{
		"version": "0.1",
		"log":     Map{"level": "error", "accesslog": Map{"disabled": true}},
		"storage": storage,
		"auth":    Map{"htpasswd": Map{"realm": "test", "path": Write(dir, "htpasswd", htpasswd)}},
		"http": Map{
			"addr":    r.Host,
			"tls":     Map{"certificate": Write(dir, "tls.crt", serving.Cert), "key": Write(dir, "tls.key", serving.Key)},
			"headers": Map{"Ratelimit-Remaining": []string{"76;w=21600"}},
		},
	})))
	r.Await(t, func() error { return accepts(r.Host) })
	return r
}

// Values are the library chart's values with which a daemon reaches this registry, and these others.
func (r *Registry) Values(others Map) Map {
	values := Map{"registries": Map{"ca": r.CA.Cert}, "extraEnv": []Map{{"name": "IMGMETA_ALLOW_ADDRESS", "value": r.Host}}}
	for key, value := range others {
		values[key] = value
	}
	return values
}

// DockerConfig holds the login that can read every image.
func (r *Registry) DockerConfig() string {
	return JSON(Map{"auths": Map{r.Host: Map{"username": user, "password": password}}})
}

// PullSecret creates the Secret "pull" from DockerConfig.
func (r *Registry) PullSecret(n Namespace) {
	r.t.Helper()
	n.Create("secrets", "pull", Map{"type": "kubernetes.io/dockerconfigjson", "stringData": Map{".dockerconfigjson": r.DockerConfig()}})
}

// Image is what Push made.
type Image struct{ Reference, Digest string }

// Pinned is "reference@digest".
func (i Image) Pinned() string { return i.Reference + "@" + i.Digest }

// Push stores "repository:tag" as an index, given the `config` object for each architecture,
// or "os/architecture" where that is not Linux.
func (r *Registry) Push(name string, configs map[string]Map) Image {
	r.t.Helper()
	repository, tag, _ := strings.Cut(name, ":")
	base := "https://" + r.Host + "/v2/" + repository
	upload := func(blob string) {
		location := r.send("POST", base+"/blobs/uploads/", "", "").Header.Get("Location")
		r.send("PUT", location+"&digest="+digest(blob), "application/octet-stream", blob)
	}
	// An empty archive. A node cannot run an image with no layer at all.
	layer := string(make([]byte, 1024))
	upload(layer)
	var manifests []Map
	for platform, config := range configs {
		os, architecture, named := strings.Cut(platform, "/")
		if !named {
			os, architecture = "linux", platform
		}
		blob := JSON(Map{"os": os, "architecture": architecture, "created": r.Created.Format(time.RFC3339), "config": config, "rootfs": Map{"type": "layers", "diff_ids": []string{digest(layer)}}})
		upload(blob)

		manifest := JSON(Map{"schemaVersion": 2, "mediaType": manifestType, "layers": []Map{descriptor("application/vnd.oci.image.layer.v1.tar", layer)},
			"config": descriptor("application/vnd.oci.image.config.v1+json", blob)})
		r.send("PUT", base+"/manifests/"+digest(manifest), manifestType, manifest)
		entry := descriptor(manifestType, manifest)
		entry["platform"] = Map{"os": os, "architecture": architecture}
		manifests = append(manifests, entry)
	}
	index := JSON(Map{"schemaVersion": 2, "mediaType": indexType, "manifests": manifests})
	r.send("PUT", base+"/manifests/"+tag, indexType, index)
	return Image{r.Host + "/" + name, digest(index)}
}

// PushApp stores an amd64 image with this entrypoint.
func (r *Registry) PushApp(name string, entrypoint ...string) Image {
	r.t.Helper()
	return r.Push(name, map[string]Map{"amd64": {"Entrypoint": entrypoint}})
}

func (r *Registry) send(method, url, contentType, body string) *http.Response {
	r.t.Helper()
	request := Must(http.NewRequest(method, url, strings.NewReader(body)))
	request.SetBasicAuth(user, password)
	request.Header.Set("Content-Type", contentType)
	request.Close = true
	response := Must(r.CA.Client().Do(request))
	response.Body.Close()
	if response.StatusCode >= 300 {
		r.t.Fatalf("%s %s: %s", method, url, response.Status)
	}
	return response
}

func digest(content string) string {
	return fmt.Sprintf("sha256:%x", sha256.Sum256([]byte(content)))
}

func descriptor(mediaType, content string) Map {
	return Map{"mediaType": mediaType, "digest": digest(content), "size": len(content)}
}

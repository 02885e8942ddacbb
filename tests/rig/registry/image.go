package registry

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"strings"
)

const (
	indexType    = "application/vnd.oci.image.index.v1+json"
	manifestType = "application/vnd.oci.image.manifest.v1+json"
	configType   = "application/vnd.oci.image.config.v1+json"
	layerType    = "application/vnd.oci.image.layer.v1.tar+gzip"
	layerCount   = 6
)

// Image is a made-up image for linux/amd64 and linux/arm64. No two share a manifest or config.
type Image struct {
	Repository, Tag string
	// Digest is that of the index.
	Digest string
	// ConfigDigest and Entrypoint are those of linux/amd64.
	ConfigDigest string
	Entrypoint   []string

	objects map[string]object
}

type object struct {
	mediaType string
	body      []byte
}

type fields = map[string]any

// Build makes an image. The same arguments always give the same digests.
func Build(repository, tag string, revision int) *Image {
	return BuildWithLabels(repository, tag, revision, 0)
}

// BuildWithLabels is Build with further labels, each of which adds 86 bytes to both configs.
func BuildWithLabels(repository, tag string, revision, labels int) *Image {
	name := fmt.Sprintf("%s:%s#%d", repository, tag, revision)
	random := noise{rand.NewChaCha8(sha256.Sum256([]byte(name)))}
	image := &Image{
		Repository: repository,
		Tag:        tag,
		Entrypoint: []string{"/usr/local/bin/server", "--build=" + random.hex(6)},
		objects:    map[string]object{},
	}
	var manifests []fields
	for _, architecture := range []string{"amd64", "arm64"} {
		config := image.add(configType, image.config(architecture, labels, random))
		if architecture == "amd64" {
			image.ConfigDigest = config["digest"].(string)
		}
		var layers []fields
		for i := range layerCount {
			layers = append(layers, fields{"mediaType": layerType, "digest": random.digest(), "size": 3_000_000 + i})
		}
		manifest := image.add(manifestType, fields{
			"schemaVersion": 2, "mediaType": manifestType, "config": config, "layers": layers,
		})
		manifest["platform"] = fields{"os": "linux", "architecture": architecture}
		manifests = append(manifests, manifest)
	}
	index := image.add(indexType, fields{"schemaVersion": 2, "mediaType": indexType, "manifests": manifests})
	image.Digest = index["digest"].(string)
	return image
}

// BuildArtifact makes an artifact with one layer of about this size.
func BuildArtifact(repository, tag string, size int) *Image {
	const sbomType = "application/spdx+json"
	random := noise{rand.NewChaCha8(sha256.Sum256([]byte(repository + ":" + tag)))}
	artifact := &Image{Repository: repository, Tag: tag, objects: map[string]object{}}
	manifest := artifact.add(manifestType, fields{
		"schemaVersion": 2, "mediaType": manifestType, "artifactType": sbomType,
		"config": artifact.add("application/vnd.oci.empty.v1+json", fields{}),
		"layers": []fields{artifact.add(sbomType, fields{"comment": random.hex(size / 2)})},
	})
	artifact.Digest = manifest["digest"].(string)
	return artifact
}

// In returns the same content under another repository's name.
func (i Image) In(repository string) *Image {
	i.Repository = repository
	return &i
}

// add stores a document and returns its descriptor.
func (i *Image) add(mediaType string, document fields) fields {
	body, err := json.Marshal(document)
	if err != nil {
		panic(err) // The documents hold only strings, numbers, lists and maps.
	}
	digest := fmt.Sprintf("sha256:%x", sha256.Sum256(body))
	i.objects[digest] = object{mediaType, body}
	return fields{"mediaType": mediaType, "digest": digest, "size": len(body)}
}

// config is sized so that a GetImageConfig reply is about 2 KB.
func (i *Image) config(architecture string, moreLabels int, random noise) fields {
	const created = "2025-06-01T12:00:00Z"
	env := []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"}
	for _, part := range []string{"RUNTIME", "LIBRARY", "ASSETS", "PLUGINS"} {
		env = append(env, part+"_VERSION=1."+random.hex(2), part+"_SHA256="+random.hex(32))
	}
	var diffIDs []string
	var history []fields
	for range layerCount {
		diffIDs = append(diffIDs, random.digest())
		history = append(history, fields{
			"created": created,
			"comment": "buildkit.dockerfile.v0",
			"created_by": "RUN /bin/sh -c set -eux; apt-get update; apt-get install -y --no-install-recommends lib" +
				random.hex(4) + "; echo '" + random.hex(32) + " *archive.tar.gz' | sha256sum -c -; " +
				"tar -xzf archive.tar.gz -C /usr/local; rm -rf archive.tar.gz /var/lib/apt/lists/* # buildkit",
		})
	}
	for _, variable := range env {
		history = append(history, fields{"created": created, "created_by": "ENV " + variable, "empty_layer": true})
	}
	labels := fields{
		"org.opencontainers.image.source":   "https://git.example.com/" + i.Repository,
		"org.opencontainers.image.version":  strings.TrimPrefix(i.Tag, "v"),
		"org.opencontainers.image.revision": random.hex(20),
		"org.opencontainers.image.licenses": "Apache-2.0",
	}
	for range moreLabels {
		labels[random.hex(8)] = random.hex(32)
	}
	return fields{
		"architecture": architecture,
		"os":           "linux",
		"created":      created,
		"rootfs":       fields{"type": "layers", "diff_ids": diffIDs},
		"history":      history,
		"config": fields{
			"User":         "65532:65532",
			"WorkingDir":   "/srv",
			"Entrypoint":   i.Entrypoint,
			"Cmd":          []string{"--config", "/etc/server/config.yaml"},
			"Env":          env,
			"ExposedPorts": fields{"8080/tcp": fields{}, "9090/tcp": fields{}},
			"Labels":       labels,
		},
	}
}

// noise keeps images from compressing better than real ones.
type noise struct{ source *rand.ChaCha8 }

func (n noise) hex(size int) string {
	raw := make([]byte, size)
	_, _ = n.source.Read(raw) // Never fails.
	return fmt.Sprintf("%x", raw)
}

func (n noise) digest() string { return "sha256:" + n.hex(32) }

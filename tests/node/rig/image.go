package rig

import (
	"archive/tar"
	"bytes"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"os"
	"strings"
	"sync"
)

// Media types.
const (
	OCIIndex       = "application/vnd.oci.image.index.v1+json"
	OCIManifest    = "application/vnd.oci.image.manifest.v1+json"
	OCIConfig      = "application/vnd.oci.image.config.v1+json"
	OCILayer       = "application/vnd.oci.image.layer.v1.tar"
	DockerList     = "application/vnd.docker.distribution.manifest.list.v2+json"
	DockerManifest = "application/vnd.docker.distribution.manifest.v2+json"
	DockerConfig   = "application/vnd.docker.container.image.v1+json"
	DockerLayer    = "application/vnd.docker.image.rootfs.diff.tar"
)

// NamedUser is in every image's /etc/passwd, with the id NamedUID.
const (
	NamedUser = "app"
	NamedUID  = "1234"
)

// Content is a blob, manifest or index, with everything that it refers to. Documents are built as text, since
// tests need JSON that no encoder writes.
type Content struct {
	MediaType string
	Data      []byte
	Children  []Content
}

// Digest names the content.
func (c Content) Digest() string { return fmt.Sprintf("sha256:%x", sha256.Sum256(c.Data)) }

// Descriptor describes the content, followed by further JSON members.
func (c Content) Descriptor(members ...string) string {
	own := fmt.Sprintf(`"mediaType":%q,"digest":%q,"size":%d`, c.MediaType, c.Digest(), len(c.Data))
	return object(append([]string{own}, members...))
}

// Inline is the member of a descriptor that holds data.
func Inline(data []byte) string {
	return fmt.Sprintf(`"data":%q`, base64.StdEncoding.EncodeToString(data))
}

func object(members []string) string { return "{" + strings.Join(members, ",") + "}" }

// Image is one platform's image. Its file system has the probe at /app and /other.
type Image struct {
	Platform string   // os/architecture[/variant]
	Members  []string // of the config file, after its platform and rootfs
	Layers   []Content

	ManifestType, ConfigType string
	ConfigDescriptor         []string // further members of the config's descriptor
	ManifestMembers          []string // further members of the manifest
}

// NewImage makes a linux/amd64 image that no node holds yet. config is the config file's "config" object.
func NewImage(config string) *Image {
	return &Image{
		Platform:     "linux/amd64",
		Members:      []string{`"config":` + config},
		Layers:       []Content{probeLayer(), Layer(map[string][]byte{"unique": []byte(rand.Text())})},
		ManifestType: OCIManifest,
		ConfigType:   OCIConfig,
	}
}

// Config is the image's config blob.
func (i *Image) Config() Content {
	var diffIDs []string
	for _, layer := range i.Layers {
		diffIDs = append(diffIDs, fmt.Sprintf("%q", layer.Digest()))
	}
	rootfs := fmt.Sprintf(`"rootfs":{"type":"layers","diff_ids":[%s]}`, strings.Join(diffIDs, ","))
	members := append([]string{platformMembers(i.Platform), rootfs}, i.Members...)
	return Content{MediaType: i.ConfigType, Data: []byte(object(members))}
}

// Manifest is what to push. Its first child is the config.
func (i *Image) Manifest() Content {
	var layers []string
	for _, layer := range i.Layers {
		layers = append(layers, layer.Descriptor())
	}
	config := i.Config()
	own := fmt.Sprintf(`"schemaVersion":2,"mediaType":%q,"config":%s,"layers":[%s]`,
		i.ManifestType, config.Descriptor(i.ConfigDescriptor...), strings.Join(layers, ","))
	data := object(append([]string{own}, i.ManifestMembers...))
	return Content{i.ManifestType, []byte(data), append([]Content{config}, i.Layers...)}
}

// Entry lists the image in an index under its own platform.
func (i *Image) Entry(members ...string) Entry {
	return Entry{i.Manifest(), append([]string{Platform(i.Platform)}, members...)}
}

// Entry is an index's entry: its content, and further members of its descriptor.
type Entry struct {
	Content Content
	Members []string
}

// Platform is the member of a descriptor that names os/architecture[/variant].
func Platform(name string) string { return `"platform":{` + platformMembers(name) + "}" }

func platformMembers(name string) string {
	parts := append(strings.Split(name, "/"), "", "")
	return fmt.Sprintf(`"os":%q,"architecture":%q,"variant":%q`, parts[0], parts[1], parts[2])
}

// Index lists entries in an OCI index.
func Index(entries ...Entry) Content {
	index := Content{MediaType: OCIIndex}
	var descriptors []string
	for _, entry := range entries {
		descriptors = append(descriptors, entry.Content.Descriptor(entry.Members...))
		index.Children = append(index.Children, entry.Content)
	}
	index.Data = fmt.Appendf(nil, `{"schemaVersion":2,"manifests":[%s]}`, strings.Join(descriptors, ","))
	return index
}

// With returns the document with further members at its end.
func (c Content) With(members ...string) Content {
	c.Data = fmt.Appendf(nil, "%s,%s}", c.Data[:len(c.Data)-1], strings.Join(members, ","))
	return c
}

// Layer is an uncompressed layer of files that everyone may run.
func Layer(files map[string][]byte) Content {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	for name, data := range files {
		must(writer.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(data))}))
		_, err := writer.Write(data)
		must(err)
	}
	must(writer.Close())
	return Content{MediaType: OCILayer, Data: archive.Bytes()}
}

// All images share this layer, so that a node unpacks it once. With no node, nothing runs it.
var probeLayer = sync.OnceValue(func() Content {
	var probe []byte
	if path := os.Getenv("NODE_PROBE"); path != "" {
		var err error
		probe, err = os.ReadFile(path)
		must(err)
	}
	passwd := "root:x:0:0::/:\n" + NamedUser + ":x:" + NamedUID + ":" + NamedUID + "::/:\n"
	return Layer(map[string][]byte{"app": probe, "other": probe, "etc/passwd": []byte(passwd)})
})

func must(err error) {
	if err != nil {
		panic(err)
	}
}

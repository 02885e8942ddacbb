package soak

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"imgmeta.example/benches/internal/bench"
)

// flood is many connections that each send the same bytes and read nothing.
type flood struct {
	server string
	size   int
	// isRaw leaves out the TLS handshake.
	isRaw bool
	sent  []byte
}

// floods need no credential, or only the token of a ServiceAccount that has no role.
func floods(token string) []flood {
	const stalledEvent = "POST /push/github HTTP/1.1\r\nx-hub-signature-256: sha256=00\r\ncontent-length: 1000000\r\n\r\n"
	const scrape = "GET /metrics HTTP/1.1\r\n"
	bearer := [2]string{"authorization", "Bearer " + token}
	grpcType := [2]string{"content-type", "application/grpc"}
	review := crowdedReview()
	return []flood{
		{"http", 920, false, []byte("GET / HTTP/1.1\r\nhost: imgmeta\r\n\r\n")},
		{"grpc", 920, false, requests(1, "/grpc.health.v1.Health/Check", statedLength(0), true, grpcType)},
		{"http", 300, false, []byte(stalledEvent + padding[:100_000])},
		{"http", 150, false, requests(200, "/gatekeeper", nil, false, [2]string{"padding", padding[:15_000]})},
		{"http", 4000, true, unfinishedHello()},
		{"admin", 2000, true, []byte(scrape + "padding: " + padding[:15_000])},
		{"admin", 5000, true, []byte(scrape + "padding: " + padding[:60_000])},
		{"admin", 60, true, []byte(strings.Repeat(scrape+"host: imgmeta\r\n\r\n", 20))},
		{"grpc", 3, false, requests(200, "/imgmeta.v1.ImageMetadataService/ResolvePod", statedLength(4_000_000), false, grpcType, bearer)},
		{"http", 3, false, fmt.Appendf(nil, "POST /admission HTTP/1.1\r\n%s: %s\r\ncontent-length: %d\r\n\r\n%s", bearer[0], bearer[1], len(review), review)},
	}
}

// requests is an HTTP/2 connection's worth of POSTs. Unless isWhole, the rest of each body never comes.
func requests(count int, path string, body []byte, isWhole bool, headers ...[2]string) []byte {
	all := bytes.NewBufferString(http2.ClientPreface)
	framer := http2.NewFramer(all, nil)
	bench.Check(framer.WriteSettings())
	for i := range count {
		var head bytes.Buffer
		encoder := hpack.NewEncoder(&head)
		for _, field := range append([][2]string{{":method", "POST"}, {":scheme", "https"}, {":path", path}}, headers...) {
			bench.Check(encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1], Sensitive: true}))
		}
		stream := uint32(2*i + 1)
		bench.Check(framer.WriteHeaders(http2.HeadersFrameParam{StreamID: stream, BlockFragment: head.Bytes(), EndHeaders: true}))
		if body != nil {
			bench.Check(framer.WriteData(stream, isWhole, body))
		}
	}
	return all.Bytes()
}

// statedLength is what comes before a gRPC message.
func statedLength(length uint32) []byte { return binary.BigEndian.AppendUint32([]byte{0}, length) }

// unfinishedHello is most of a TLS ClientHello of 64 KB.
func unfinishedHello() (records []byte) {
	hello := append([]byte{1, 0, 0xff, 0}, make([]byte, 60_000)...)
	for part := range slices.Chunk(hello, 16_000) {
		records = binary.BigEndian.AppendUint16(append(records, 22, 3, 1), uint16(len(part)))
		records = append(records, part...)
	}
	return records
}

func reviewOf(operation, spec string) string {
	const review = `{"apiVersion":"admission.k8s.io/v1","request":{"uid":"1","kind":{"kind":"Pod"},"operation":%q,"namespace":%q,"object":{"spec":%s}}}`
	return fmt.Sprintf(review, operation, hostileName, spec)
}

// crowdedReview has 6.9 MiB of empty containers.
func crowdedReview() string { return reviewOf("CREATE", `{"containers":`+list("{}", 2_400_000)+"}") }

func list(item string, count int) string { return "[" + strings.Repeat(item+",", count) + item + "]" }

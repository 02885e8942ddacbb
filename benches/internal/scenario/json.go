package scenario

import (
	"bytes"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/benches/internal/load"
	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/daemon"
)

// JSON compares the cost of a hit over HTTP/1.1 and JSON with that of the same hit over gRPC.
func JSON(r *bench.Run, table *report.Table) {
	const connections = 32
	table.Note = fmt.Sprintf("CPU per hit on one daemon. The peer is its own gRPC listener. HTTP/1.1 carries one call at a time, "+
		"so both have %d connections with one call in flight on each.", connections)

	l := newHitLoad(r, r.Size(1500), "--http-listen=127.0.0.1:0")
	d := l.daemon
	httpAddress := bench.Must(daemon.Listener(r.Ctx, d.Process, "http"))
	compare := func(name, method string, grpcFill, grpcHits, jsonFill, jsonHits []*load.Call) {
		target := load.Target{Address: d.Address, Method: method, Connections: connections, Depth: 1}
		grpc := filled(r, endpoint{d.Process, target}, grpcFill, grpcHits)
		target.Address, target.JSON = httpAddress, true
		json := filled(r, endpoint{d.Process, target}, jsonFill, jsonHits)
		compete(r, json, grpc)
		table.Add(report.Row{Measure: name, Measured: json.cost(), Peer: grpc.cost()}, ratioAtMost("JSON ÷ gRPC", json.costOver(grpc), 2))
	}

	var fill, hits []*load.Call
	for _, j := range scattered(len(l.keys)) {
		k := l.keys[j]
		body := bench.Must(protojson.Marshal(k.request))
		fill = append(fill, load.NewJSONCall(getImageConfig, body, viaJSON[pb.GetImageConfigResponse](k.verifyEncoded)))
		hits = append(hits, load.NewJSONCall(getImageConfig, body, jsonHits(k.image.Digest)))
	}
	compare("`GetImageConfig`", getImageConfig, fillCalls(l.keys), hitCalls(l.keys), fill, hits)

	fill, hits = nil, nil
	for _, j := range scattered(len(l.apps)) {
		a := l.apps[j]
		body := fmt.Appendf(nil, `{"namespace":%q,"pod":%s}`, a.Namespace, a.admission(r.Templates()).PodJson)
		fill = append(fill, load.NewJSONCall(resolvePod, body, viaJSON[pb.ResolvePodResponse](a.verifyEncoded)))
		hits = append(hits, load.NewJSONCall(resolvePod, body, jsonHits(a.pinned...)))
	}
	grpcFill, grpcHits := podCalls(r.Templates(), l.apps)
	compare("`ResolvePod`", resolvePod, grpcFill, grpcHits, fill, hits)
}

// viaJSON puts a JSON reply through the check of a gRPC one.
func viaJSON[M any, P interface {
	*M
	proto.Message
}](check func([]byte) error) func([]byte) error {
	return func(reply []byte) error {
		message := P(new(M))
		if err := (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(reply, message); err != nil {
			return err
		}
		encoded, err := proto.Marshal(message)
		if err != nil {
			return err
		}
		return check(encoded)
	}
}

// jsonHits looks for each image's digest, and for as many hits.
func jsonHits(digests ...string) func([]byte) error {
	return func(reply []byte) error {
		right := bytes.Count(reply, []byte(`"CACHE_STATUS_HIT"`)) == len(digests)
		for _, digest := range digests {
			right = right && bytes.Contains(reply, []byte(digest))
		}
		if !right {
			return fmt.Errorf("not a hit on %s: %s", digests, reply)
		}
		return nil
	}
}

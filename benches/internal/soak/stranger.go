package soak

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"imgmeta.example/benches/internal/bench"
	"imgmeta.example/rig/daemon"
)

const (
	sharedToken      = "0123456789abcdef0123456789abcdef"
	newcomerAnswered = "new connection answered"
	denseRefused     = "dense request refused"
)

// httpFlags open the HTTP listener, on which a caller must then have a token.
func httpFlags(r *bench.Run) []string {
	tokens := filepath.Join(r.Dir, "tokens")
	bench.Check(os.WriteFile(tokens, []byte(sharedToken), 0o600))
	return []string{"--http-listen=127.0.0.1:0", "--admit=pin,platforms", "--admit-token-file=" + tokens, "--push-token-file=" + tokens}
}

// stranger floods the HTTP and admin ports with no credential. Beside it, one holder of a token sends
// requests that would be huge once parsed, and another must be answered on each new connection.
type stranger struct {
	*callers
	mu sync.Mutex
	// addresses are those of the daemon `of`, by server.
	addresses map[string]string
	of        *daemon.Daemon
}

// Each request has a connection of its own, which must get through the flood.
var newcomer = &http.Client{Timeout: callTimeout, Transport: &http.Transport{DisableKeepAlives: true}}

func (s *stranger) address(server string) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if d := s.daemon.Load(); d != s.of {
		s.of, s.addresses = d, map[string]string{}
		for _, name := range []string{"http", "admin"} {
			// A daemon that has just been stopped gives none, and every dial then fails.
			s.addresses[name], _ = daemon.Listener(s.r.Ctx, d.Process, name)
		}
	}
	return s.addresses[server]
}

// run returns when ctx has ended and every connection is closed.
func (s *stranger) run(ctx context.Context) {
	stalled := "POST /push/github HTTP/1.1\r\nx-hub-signature-256: sha256=00\r\ncontent-length: 1000000\r\n\r\n"
	waves := []struct {
		server string
		size   int
		sent   []byte
	}{
		{"http", 920, []byte("GET / HTTP/1.1\r\nhost: imgmeta\r\n\r\n")},
		{"http", 300, []byte(stalled + strings.Repeat(" ", 100_000))},
		{"http", 150, largeHeads(200)},
		{"admin", 2000, []byte("GET /metrics HTTP/1.1\r\npadding: " + strings.Repeat("x", 15_000))},
		{"admin", 60, bytes.Repeat([]byte("GET /metrics HTTP/1.1\r\nhost: imgmeta\r\n\r\n"), 20)},
	}
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		for ticks := time.Tick(step / 2); ctx.Err() == nil; await(ctx, ticks) {
			s.askAsNewcomer()
		}
	})
	for bursts := time.Tick(burstPeriod); ctx.Err() == nil; await(ctx, bursts) {
		running.Go(s.sendDenseRequests)
		for _, wave := range waves {
			address := s.address(wave.server)
			for i := 0; i < s.r.Size(wave.size) && ctx.Err() == nil; i++ {
				running.Go(func() { holdOpen(ctx, address, wave.sent) })
			}
			await(ctx, time.After(waveLength))
		}
	}
}

// holdOpen sends bytes and reads nothing. The daemon may close the connection at any time.
func holdOpen(ctx context.Context, address string, sent []byte) {
	ctx, cancel := context.WithTimeout(ctx, 2*waveLength)
	defer cancel()
	conn, err := new(net.Dialer).DialContext(ctx, "tcp", address)
	if err != nil {
		return
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	_, _ = conn.Write(sent)
	<-ctx.Done()
}

// largeHeads is an HTTP/2 connection's worth of requests whose bodies never come.
func largeHeads(count int) []byte {
	all := bytes.NewBufferString(http2.ClientPreface)
	framer := http2.NewFramer(all, nil)
	bench.Check(framer.WriteSettings())
	for i := range count {
		var head bytes.Buffer
		encoder := hpack.NewEncoder(&head)
		for _, field := range [][2]string{{":method", "POST"}, {":scheme", "http"}, {":path", "/gatekeeper"}, {"padding", strings.Repeat("x", 15_000)}} {
			bench.Check(encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1], Sensitive: true}))
		}
		bench.Check(framer.WriteHeaders(http2.HeadersFrameParam{StreamID: uint32(2*i + 1), BlockFragment: head.Bytes(), EndHeaders: true}))
	}
	return all.Bytes()
}

func reviewOf(operation, spec string) string {
	const review = `{"apiVersion":"admission.k8s.io/v1","request":{"uid":"1","kind":{"kind":"Pod"},"operation":%q,"namespace":%q,"object":{"spec":%s}}}`
	return fmt.Sprintf(review, operation, hostileName, spec)
}

func (s *stranger) askAsNewcomer() {
	s.expect(newcomerAnswered, "/admission/"+sharedToken, reviewOf("DELETE", "{}"), `"allowed":true`)
	s.expect(newcomerAnswered, "/push/github", `{"zen":"ping"}`, "{}")
}

func (s *stranger) sendDenseRequests() {
	list := func(item string, count int) string { return "[" + strings.Repeat(item+",", count) + item + "]" }
	terms := `{"containers":[{"image":"app"}],"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":%s}}}}`
	for _, request := range [][2]string{
		{"/admission/" + sharedToken, reviewOf("CREATE", `{"containers":`+list("{}", 2_400_000)+"}")},
		{"/admission/" + sharedToken, reviewOf("CREATE", fmt.Sprintf(terms, list(`{"matchFields":[{}]}`, 50_000)))},
		{"/push/distribution?token=" + sharedToken, `{"events":` + list(`{"":0}`, 140_000) + "}"},
	} {
		s.expect(denseRefused, request[0], request[1], "the limit of", "OVERLOADED")
	}
}

// expect posts a signed body, and wants one of the texts in the reply unless the daemon was restarting.
func (s *stranger) expect(outcome, path, body string, wanted ...string) {
	q := question{start: time.Now()}
	reply, err := s.post(path, body)
	q.end = time.Now()
	for _, text := range wanted {
		if strings.Contains(reply, text) {
			s.record(outcome, nil)
			return
		}
	}
	if err == nil || !s.ledger.cutOff(q, "Unavailable") {
		route, _, _ := strings.Cut(path[1:], "/")
		s.record("new connection failed", fmt.Errorf("%s: /%s gave %q, %v", q.end.Format(time.TimeOnly), route, reply, err))
	}
}

func (s *stranger) post(path, body string) (string, error) {
	request, err := http.NewRequest("POST", "http://"+s.address("http")+path, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	signature := hmac.New(sha256.New, []byte(sharedToken))
	signature.Write([]byte(body))
	request.Header.Set("X-Hub-Signature-256", fmt.Sprintf("sha256=%x", signature.Sum(nil)))
	response, err := newcomer.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	return string(reply), err
}

package soak

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"time"

	"imgmeta.example/benches/internal/bench"
)

const (
	newcomerAnswered = "new connection answered"
	denseRefused     = "dense request refused"
	rolelessRefused  = "caller with no role refused"
)

// The stranger has an address of its own, as a pod has. From a caller's address, a flood can close that
// caller's new connections, since nothing tells the two apart.
var strangerDialer = net.Dialer{LocalAddr: &net.TCPAddr{IP: net.IPv4(127, 0, 0, 2)}}

// stranger floods every port. Beside it, one holder of a token sends requests that would be huge once
// parsed, and another must be answered on each new connection.
type stranger struct {
	*callers
	// token is that of a ServiceAccount with no role.
	token string
	// newcomer gives each request a connection of its own, which must get through the flood.
	newcomer *http.Client
}

func newStranger(c *callers) *stranger {
	return &stranger{
		callers:  c,
		token:    bench.Must(c.cluster.Token(c.r.Ctx, hostileName)),
		newcomer: &http.Client{Timeout: callTimeout, Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: c.tls}},
	}
}

// run returns when ctx has ended and every connection is closed.
func (s *stranger) run(ctx context.Context) {
	floods := floods(s.token)
	var running sync.WaitGroup
	defer running.Wait()
	running.Go(func() {
		for ticks := time.Tick(step / 2); ctx.Err() == nil; await(ctx, ticks) {
			s.askAsNewcomer()
		}
	})
	for bursts := time.Tick(burstPeriod); ctx.Err() == nil; await(ctx, bursts) {
		running.Go(s.sendDenseRequests)
		running.Go(s.askWithNoRole)
		for _, flood := range floods {
			for i := 0; i < s.r.Size(flood.size) && ctx.Err() == nil; i++ {
				running.Go(func() { s.holdOpen(ctx, flood) })
			}
			await(ctx, time.After(waveLength))
		}
	}
}

// holdOpen is one connection of a flood. The daemon may close it at any time.
func (s *stranger) holdOpen(ctx context.Context, flood flood) {
	ctx, cancel := context.WithTimeout(ctx, 2*waveLength)
	defer cancel()
	socket, err := strangerDialer.DialContext(ctx, "tcp", s.daemon.Load().ports[flood.server])
	if err != nil {
		return
	}
	// A reset leaves no port in TIME_WAIT, of which floods would use up the address's.
	_ = socket.(*net.TCPConn).SetLinger(0)
	context.AfterFunc(ctx, func() { socket.Close() })
	conn := socket
	if !flood.isRaw {
		conn = tls.Client(socket, s.tls)
	}
	_, _ = conn.Write(flood.sent)
	<-ctx.Done()
}

func (s *stranger) askAsNewcomer() {
	s.expect(newcomerAnswered, "/admission/"+sharedToken, reviewOf("DELETE", "{}"), `"allowed":true`)
	s.expect(newcomerAnswered, "/push/github", `{"zen":"ping"}`, "{}")
}

func (s *stranger) askWithNoRole() {
	if reply, _ := s.post("/admission", reviewOf("CREATE", `{"containers":[{"image":"app"}]}`)); strings.Contains(reply, "needs the verb") {
		s.record(rolelessRefused, nil)
	}
}

func (s *stranger) sendDenseRequests() {
	terms := `{"containers":[{"image":"app"}],"affinity":{"nodeAffinity":{"requiredDuringSchedulingIgnoredDuringExecution":{"nodeSelectorTerms":%s}}}}`
	for _, request := range [][2]string{
		{"/admission/" + sharedToken, crowdedReview()},
		{"/admission/" + sharedToken, reviewOf("CREATE", fmt.Sprintf(terms, list(`{"matchFields":[{}]}`, 50_000)))},
		{"/push/distribution?token=" + sharedToken, `{"events":` + list(`{"":0}`, 140_000) + "}"},
	} {
		s.expect(denseRefused, request[0], request[1], "the limit of", "OVERLOADED", "--memory-limit")
	}
}

// expect posts a body, and wants one of the texts in the reply unless the daemon was restarting.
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

// post signs the body. It sends the token with no role too, which counts where nothing else opens the path.
func (s *stranger) post(path, body string) (string, error) {
	request, err := http.NewRequest("POST", "https://"+s.daemon.Load().ports["http"]+path, strings.NewReader(body))
	if err != nil {
		return "", err
	}
	signature := hmac.New(sha256.New, []byte(sharedToken))
	signature.Write([]byte(body))
	request.Header.Set("X-Hub-Signature-256", fmt.Sprintf("sha256=%x", signature.Sum(nil)))
	request.Header.Set("Authorization", "Bearer "+s.token)
	response, err := s.newcomer.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(response.Body)
	return string(reply), err
}

// Package daemon runs `imgmeta serve` and reads its metrics.
package daemon

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/rig/proc"
)

// Daemon is a running imgmeta.
type Daemon struct {
	*proc.Process
	// Address is that of the gRPC listener.
	Address string
	Client  pb.ImageMetadataServiceClient

	conn  *grpc.ClientConn
	admin string
}

var adminClient = &http.Client{Timeout: time.Minute}

// Start runs the daemon and waits until it is ready. Without a --listen flag, it takes a free port.
func Start(ctx context.Context, binary, dir string, cores proc.Cores, flags ...string) (*Daemon, error) {
	argv := append([]string{binary, "serve", "--admin-listen=127.0.0.1:0", "--log-format=json"}, flags...)
	if !slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(flag, "--listen=") }) {
		argv = append(argv, "--listen=127.0.0.1:0")
	}
	process, err := proc.Start(proc.Command{Name: "imgmeta", Dir: dir, Cores: cores, Argv: argv})
	if err != nil {
		return nil, err
	}
	d := &Daemon{Process: process}
	if err := d.connect(ctx); err != nil {
		process.Kill()
		return nil, err
	}
	return d, nil
}

func (d *Daemon) connect(ctx context.Context) (err error) {
	if d.Address, err = Listener(ctx, d.Process, "grpc"); err != nil {
		return err
	}
	if d.admin, err = Listener(ctx, d.Process, "admin"); err != nil {
		return err
	}
	if err := d.Await(ctx, time.Millisecond, func() error { _, err := d.Get("/readyz"); return err }); err != nil {
		return err
	}
	d.conn, err = grpc.NewClient("passthrough:///"+d.Address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	d.Client = pb.NewImageMetadataServiceClient(d.conn)
	return err
}

// Stop kills the daemon. It may be called again.
func (d *Daemon) Stop() {
	_ = d.conn.Close()
	d.Kill()
}

// Listener waits for the JSON log line that tells on which TCP address a server listens.
func Listener(ctx context.Context, process *proc.Process, server string) (address string, err error) {
	err = process.Await(ctx, 2*time.Millisecond, func() error {
		for line := range strings.Lines(process.Output()) {
			var entry struct{ Server, Address string }
			if json.Unmarshal([]byte(line), &entry) == nil && entry.Server == server && !strings.HasPrefix(entry.Address, "unix:") {
				address = entry.Address
				return nil
			}
		}
		return fmt.Errorf("%s is not listening", server)
	})
	return address, err
}

// Get reads a path of the admin listener.
func (d *Daemon) Get(path string) (string, error) { return Fetch(adminClient, "http://"+d.admin+path) }

// Fetch gets a URL and expects 200.
func Fetch(client *http.Client, url string) (string, error) {
	return fetchWith(client, url, "")
}

func fetchWith(client *http.Client, url, token string) (string, error) {
	request, err := http.NewRequest("GET", url, nil)
	if err != nil {
		return "", err
	}
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := client.Do(request)
	if err != nil {
		return "", err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if response.StatusCode != http.StatusOK {
		return "", fmt.Errorf("%s: %s: %s", url, response.Status, body)
	}
	return string(body), err
}

// Metrics maps a series, such as `imgmeta_bindings{state="ready"}`, to its value.
type Metrics map[string]float64

// Metrics scrapes the daemon.
func (d *Daemon) Metrics() (Metrics, error) { return d.MetricsWith("") }

// MetricsWith does so with a scraper's token.
func (d *Daemon) MetricsWith(token string) (Metrics, error) {
	text, err := fetchWith(adminClient, "http://"+d.admin+"/metrics", token)
	if err != nil {
		return nil, err
	}
	metrics := Metrics{}
	for line := range strings.Lines(text) {
		space := strings.LastIndexByte(line, ' ')
		if space < 0 || line[0] == '#' {
			continue
		}
		if metrics[line[:space]], err = strconv.ParseFloat(strings.TrimSpace(line[space:]), 64); err != nil {
			return nil, err
		}
	}
	return metrics, nil
}

// Bindings returns how many containers are in a state.
func (m Metrics) Bindings(state string) int {
	return int(m[fmt.Sprintf("imgmeta_bindings{state=%q}", state)])
}

// AwaitWatches waits until every workload has been listed.
func (d *Daemon) AwaitWatches(ctx context.Context) error {
	return d.Await(ctx, 5*time.Millisecond, func() error {
		metrics, err := d.Metrics()
		if err != nil {
			return err
		}
		for _, kind := range []string{"Deployment", "ReplicaSet", "Pod"} {
			if metrics[fmt.Sprintf("imgmeta_watch_up{kind=%q}", kind)] != 1 {
				return fmt.Errorf("the %s watch is not up", kind)
			}
		}
		for series, value := range metrics {
			if strings.HasPrefix(series, "imgmeta_watch_up{") && value != 1 {
				return fmt.Errorf("%s is %v", series, value)
			}
		}
		return nil
	})
}

// AwaitWarm waits until every workload has been listed, and at least count containers are warm
// with none left over.
func (d *Daemon) AwaitWarm(ctx context.Context, count int) error {
	if err := d.AwaitWatches(ctx); err != nil {
		return err
	}
	return d.Await(ctx, 250*time.Millisecond, func() error {
		metrics, err := d.Metrics()
		if err != nil {
			return err
		}
		ready, pending, failing := metrics.Bindings("ready"), metrics.Bindings("pending"), metrics.Bindings("failing")
		if ready < count || pending+failing > 0 {
			return fmt.Errorf("%d of %d bindings are ready, %d pending and %d failing", ready, count, pending, failing)
		}
		return nil
	})
}

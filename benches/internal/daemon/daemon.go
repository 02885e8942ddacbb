// Package daemon runs `imgmeta serve` and reads its metrics.
package daemon

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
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

	"imgmeta.example/benches/internal/proc"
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

// Start runs the daemon on free ports and waits until it is ready.
func Start(ctx context.Context, binary, dir string, cores proc.Cores, flags ...string) (*Daemon, error) {
	process, err := proc.Start(dir, "imgmeta", cores, slices.Concat([]string{binary, "serve",
		"--listen=127.0.0.1:0", "--admin-listen=127.0.0.1:0", "--log-format=json"}, flags)...)
	if err != nil {
		return nil, err
	}
	d := &Daemon{Process: process}
	if err = d.Await(ctx, time.Millisecond, d.ready); err == nil {
		d.conn, err = grpc.NewClient("passthrough:///"+d.Address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	}
	if err != nil {
		process.Stop()
		return nil, err
	}
	d.Client = pb.NewImageMetadataServiceClient(d.conn)
	return d, nil
}

// Stop ends the daemon. It may be called again.
func (d *Daemon) Stop() {
	_ = d.conn.Close()
	d.Process.Stop()
}

func (d *Daemon) ready() error {
	addresses := map[string]string{}
	for line := range bytes.Lines(d.Output()) {
		var entry struct{ Message, Server, Address string }
		if json.Unmarshal(line, &entry) == nil && entry.Message == "listening" {
			addresses[entry.Server] = entry.Address
		}
	}
	if d.Address, d.admin = addresses["grpc"], addresses["admin"]; d.Address == "" || d.admin == "" {
		return errors.New("not listening")
	}
	_, err := d.get("/readyz")
	return err
}

func (d *Daemon) get(path string) ([]byte, error) {
	response, err := adminClient.Get("http://" + d.admin + path)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, fmt.Errorf("%s: %s", path, response.Status)
	}
	return io.ReadAll(response.Body)
}

// Metrics maps a series, such as `imgmeta_bindings{state="ready"}`, to its value.
type Metrics map[string]float64

// Metrics scrapes the daemon.
func (d *Daemon) Metrics() (Metrics, error) {
	text, err := d.get("/metrics")
	if err != nil {
		return nil, err
	}
	metrics := Metrics{}
	for line := range strings.Lines(string(text)) {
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

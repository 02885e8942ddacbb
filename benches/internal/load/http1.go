package load

import (
	"bufio"
	"bytes"
	"fmt"
	"net"
	"net/http"
	"time"
)

// http1 posts JSON over one HTTP/1.1 connection, as policy engines do.
type http1 struct {
	net.Conn
	reader *bufio.Reader
	body   bytes.Buffer
}

// NewJSONCall encodes a request for a Generator whose protocol is JSON.
func NewJSONCall(method string, body []byte, check func(reply []byte) error) *Call {
	const head = "POST %s HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
	return &Call{fmt.Appendf(nil, head, method, len(body), body), check}
}

func dialHTTP1(address string) (*http1, error) {
	socket, err := net.DialTimeout("tcp", address, 10*time.Second)
	return &http1{Conn: socket, reader: bufio.NewReaderSize(socket, 64<<10)}, err
}

// run ignores the depth, since HTTP/1.1 has one call in flight.
func (c *http1) run(_ int, next func() *Call) error {
	if err := c.SetDeadline(time.Now().Add(3 * time.Minute)); err != nil {
		return err
	}
	for call := next(); call != nil; call = next() {
		if _, err := c.Write(call.request); err != nil {
			return err
		}
		response, err := http.ReadResponse(c.reader, nil)
		if err != nil {
			return err
		}
		c.body.Reset()
		if _, err := c.body.ReadFrom(response.Body); err != nil {
			return err
		}
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", response.Status, &c.body)
		}
		if err := call.check(c.body.Bytes()); err != nil {
			return err
		}
	}
	return nil
}

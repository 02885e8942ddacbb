package load

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"
)

const (
	initialWindow = 65535
	receiveWindow = 1 << 30
	// A gRPC message starts with a compression flag and a length.
	prefixSize = 5
)

// conn makes unary gRPC calls of one method over one HTTP/2 connection, from one goroutine.
type conn struct {
	socket  net.Conn
	reader  *bufio.Reader
	writer  *bufio.Writer
	framer  *http2.Framer
	decoder *hpack.Decoder
	// The first header block fills the server's table, and all later ones refer to it.
	headers, laterHeaders []byte

	nextID     uint32
	sendWindow int
	received   int
	open       map[uint32]*stream
	spare      []*stream
	// The trailers of the header block being decoded.
	status, message string
}

type stream struct {
	call *Call
	body []byte
}

func dial(target Target) (*conn, error) {
	socket, err := net.DialTimeout("tcp", target.Address, 10*time.Second)
	if err != nil {
		return nil, err
	}
	if target.TLS != nil {
		socket = tls.Client(socket, target.TLS)
	}
	c := &conn{
		socket:     socket,
		reader:     bufio.NewReaderSize(socket, 128<<10),
		writer:     bufio.NewWriterSize(socket, 32<<10),
		nextID:     1,
		sendWindow: initialWindow,
		open:       map[uint32]*stream{},
	}
	c.framer = http2.NewFramer(c.writer, c.reader)
	c.framer.SetReuseFrames()
	c.decoder = hpack.NewDecoder(4096, func(field hpack.HeaderField) {
		switch field.Name {
		case "grpc-status":
			c.status = field.Value
		case "grpc-message":
			c.message = field.Value
		}
	})
	c.headers, c.laterHeaders = encodeHeaders(target)

	_, err = c.writer.WriteString(http2.ClientPreface)
	return c, errors.Join(err,
		c.framer.WriteSettings(http2.Setting{ID: http2.SettingInitialWindowSize, Val: receiveWindow}),
		c.framer.WriteWindowUpdate(0, receiveWindow),
		c.writer.Flush())
}

func encodeHeaders(target Target) (first, later []byte) {
	fields := [][2]string{
		{":method", "POST"}, {":scheme", "http"}, {":path", target.Method}, {":authority", target.Address},
		{"content-type", "application/grpc"}, {"te", "trailers"},
	}
	if target.Token != "" {
		fields = append(fields, [2]string{"authorization", "Bearer " + target.Token})
	}
	var blocks bytes.Buffer
	encoder := hpack.NewEncoder(&blocks)
	var firstSize int
	for range 2 {
		firstSize = blocks.Len()
		for _, field := range fields {
			_ = encoder.WriteField(hpack.HeaderField{Name: field[0], Value: field[1]}) // A Buffer cannot fail.
		}
	}
	return blocks.Bytes()[:firstSize], blocks.Bytes()[firstSize:]
}

func (c *conn) Close() error { return c.socket.Close() }

func (c *conn) run(depth int, next func() *Call) error {
	if err := c.socket.SetDeadline(time.Now().Add(3 * time.Minute)); err != nil {
		return err
	}
	for call := next(); call != nil || len(c.open) > 0; {
		if call != nil && len(c.open) < depth && len(call.request) <= c.sendWindow {
			if err := c.send(call); err != nil {
				return err
			}
			call = next()
		} else if err := c.receive(); err != nil {
			return err
		}
	}
	return nil
}

func (c *conn) send(call *Call) error {
	s := &stream{}
	if last := len(c.spare) - 1; last >= 0 {
		s, c.spare = c.spare[last], c.spare[:last]
	}
	s.call, s.body = call, s.body[:0]
	id := c.nextID
	c.nextID += 2
	c.open[id] = s
	c.sendWindow -= len(call.request)

	err := c.framer.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: c.headers, EndHeaders: true})
	c.headers = c.laterHeaders
	return errors.Join(err, c.framer.WriteData(id, true, call.request))
}

// receive handles one frame. Writes are held back while there is more to read, to save system calls.
func (c *conn) receive() error {
	if c.reader.Buffered() == 0 {
		if err := c.writer.Flush(); err != nil {
			return err
		}
	}
	frame, err := c.framer.ReadFrame()
	if err != nil {
		return err
	}
	switch frame := frame.(type) {
	case *http2.DataFrame:
		return c.onData(frame)
	case *http2.HeadersFrame:
		return c.onHeaders(frame)
	case *http2.WindowUpdateFrame:
		if frame.StreamID == 0 {
			c.sendWindow += int(frame.Increment)
		}
	case *http2.SettingsFrame:
		if !frame.IsAck() {
			return c.framer.WriteSettingsAck()
		}
	case *http2.PingFrame:
		if !frame.IsAck() {
			return c.framer.WritePing(true, frame.Data)
		}
	case *http2.RSTStreamFrame:
		if c.open[frame.StreamID] != nil {
			return fmt.Errorf("the server reset a call: %v", frame.ErrCode)
		}
	case *http2.GoAwayFrame:
		return fmt.Errorf("the server closed the connection: %v %s", frame.ErrCode, frame.DebugData())
	}
	return nil
}

func (c *conn) onData(frame *http2.DataFrame) error {
	s := c.open[frame.StreamID]
	if s == nil || frame.StreamEnded() {
		return errors.New("data outside a call, or a call without trailers")
	}
	s.body = append(s.body, frame.Data()...)
	if c.received += int(frame.Length); c.received < receiveWindow/2 {
		return nil
	}
	used := uint32(c.received)
	c.received = 0
	return c.framer.WriteWindowUpdate(0, used)
}

func (c *conn) onHeaders(frame *http2.HeadersFrame) error {
	c.status, c.message = "", ""
	if _, err := c.decoder.Write(frame.HeaderBlockFragment()); err != nil {
		return err
	}
	if err := c.decoder.Close(); err != nil || !frame.StreamEnded() {
		return err
	}
	s := c.open[frame.StreamID]
	if s == nil {
		return errors.New("trailers outside a call")
	}
	delete(c.open, frame.StreamID)
	c.spare = append(c.spare, s)
	if c.status != "0" {
		return fmt.Errorf("gRPC status %q: %s", c.status, c.message)
	}
	if len(s.body) < prefixSize || int(binary.BigEndian.Uint32(s.body[1:])) != len(s.body)-prefixSize {
		return errors.New("the reply is not exactly one message")
	}
	return s.call.check(s.body[prefixSize:])
}

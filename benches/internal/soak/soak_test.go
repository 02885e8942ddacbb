package soak

import (
	"testing"
	"time"

	pb "imgmeta.example/client/imgmetav1"

	"imgmeta.example/benches/internal/report"
	"imgmeta.example/rig/registry"
)

func at(seconds int) time.Time { return time.Unix(int64(1000+seconds), 0) }

// history: at 0 the registry gives alice the image and refuses bob. Namespace a holds alice's
// login until 5, and b holds bob's. The API server is down from 12 to 16, the registry at 40 and 90.
func history() (*ledger, *registry.Image) {
	l, image := newLedger(), registry.Build("a/app", "v1", 0)
	l.beginLogin("a", "alice", at(-10))
	l.beginLogin("b", "bob", at(-10))
	l.noteEvent(registry.Event{User: "alice", Repository: "a/app", Image: image}, at(0))
	l.noteEvent(registry.Event{User: "bob", Repository: "a/app", Refused: true}, at(0))
	l.beginLogin("a", "carol", at(5))(at(5))
	l.begin(&l.outages, at(12))(at(16))
	l.noteFault(at(40))
	l.noteFault(at(90))
	return l, image
}

func ask(namespace, user string, second int) question {
	return question{namespace: namespace, user: user, repository: "a/app", tag: "v1", maxAge: ttl, start: at(second), end: at(second)}
}

func TestAnswersMustTraceToTheRegistry(t *testing.T) {
	l, image := history()
	hit := &pb.Provenance{Cache: pb.CacheStatus_CACHE_STATUS_HIT}
	warned := &pb.Provenance{Cache: pb.CacheStatus_CACHE_STATUS_HIT, Warnings: []string{"old Secret"}}
	stale := &pb.Provenance{Cache: pb.CacheStatus_CACHE_STATUS_STALE}
	for name, c := range map[string]struct {
		q          question
		provenance *pb.Provenance
		digest     string
		right      bool
	}{
		"own image":                  {ask("a", "", 1), hit, image.Digest, true},
		"another digest":             {ask("a", "", 1), hit, "sha256:0", false},
		"another tenant":             {ask("b", "", 1), hit, image.Digest, false},
		"before the registry spoke":  {ask("a", "", -1), hit, image.Digest, false},
		"rotated Secret":             {ask("a", "", 15), hit, image.Digest, false},
		"rotated Secret, marked":     {ask("a", "", 15), warned, image.Digest, true},
		"expired grant":              {ask("", "alice", 41), hit, image.Digest, false},
		"stale in an outage":         {ask("", "alice", 41), stale, image.Digest, true},
		"stale with a well registry": {ask("", "alice", 30), stale, image.Digest, false},
		"too stale":                  {ask("", "alice", 91), stale, image.Digest, false},
	} {
		err := l.judgeAnswer(c.q, c.provenance, func(e registry.Event) bool { return resolved(e, "v1", c.digest) })
		if (err == nil) != c.right {
			t.Errorf("%s: the verdict is %v", name, err)
		}
	}
}

func TestFailuresMustHaveACause(t *testing.T) {
	l, _ := history()
	for _, c := range []struct {
		q      question
		reason string
		right  bool
	}{
		{ask("b", "", 1), "CREDENTIALS_REJECTED", true},
		{ask("b", "", 10), "CREDENTIALS_REJECTED", false},
		{ask("a", "", 1), "CREDENTIALS_REJECTED", false},
		{ask("a", "", 41), "REGISTRY_UNAVAILABLE", true},
		{ask("a", "", 70), "REGISTRY_UNAVAILABLE", false},
		{ask("a", "", 13), "CLUSTER_UNAVAILABLE", true},
		{ask("a", "", 41), "CLUSTER_UNAVAILABLE", false},
		{ask("a", "", 41), "IMAGE_NOT_FOUND", false},
	} {
		if err := l.judgeFailure(c.q, c.reason); (err == nil) != c.right {
			t.Errorf("%s for %s at %v: the verdict is %v", c.reason, c.q.namespace, c.q.start.Sub(at(0)), err)
		}
	}
}

func TestAnImageIsKnownUntilItsProofLapses(t *testing.T) {
	refuse := func(l *ledger) { l.noteEvent(registry.Event{User: "alice", Repository: "a/app", Refused: true}, at(2)) }
	for name, c := range map[string]struct {
		then  func(*ledger)
		q     question
		known bool
	}{
		"in an outage":         {func(*ledger) {}, ask("", "alice", 41), true},
		"too old":              {func(*ledger) {}, ask("", "alice", 91), false},
		"another login":        {func(*ledger) {}, ask("", "bob", 41), false},
		"rotated Secret":       {func(*ledger) {}, ask("a", "", 41), false},
		"refused since":        {refuse, ask("", "alice", 41), false},
		"pushed since":         {func(l *ledger) { l.notePush("a/app", "v1", at(2)) }, ask("", "alice", 41), false},
		"killed at once":       {func(l *ledger) { l.noteKill(at(1)) }, ask("", "alice", 41), false},
		"killed a while after": {func(l *ledger) { l.noteKill(at(20)) }, ask("", "alice", 41), true},
	} {
		l, _ := history()
		l.noteConfig(ask("a", "", 0), at(0))
		c.then(l)
		if got := l.isKnown(c.q); got != c.known {
			t.Errorf("%s: known is %v", name, got)
		}
	}
}

func TestSteadyGrowthIsALeakAndEarlyGrowthIsNot(t *testing.T) {
	var leaking, filling levels
	for i := range 100 {
		progress := float64(i) / 100
		grown, filled := 100*(1+progress), 100*(1+min(progress, 0.4))
		leaking = append(leaking, level{progress, grown, grown, grown})
		filling = append(filling, level{progress, filled, filled, filled})
	}
	if missed := (report.Table{Rows: leaking.rows(true)}).Missed(); missed != 3 {
		t.Errorf("%d of 3 leaks were found", missed)
	}
	if missed := (report.Table{Rows: filling.rows(true)}).Missed(); missed != 0 {
		t.Errorf("%d levels were taken for leaks", missed)
	}
}

package generate

import (
	"sync"
	"sync/atomic"
)

// event is a token, or else the end of a request, with its reason or its error.
type event struct {
	token   int
	logProb float64
	reused  int
	reason  Reason
	err     error
}

func (e event) isEnd() bool { return e.reason != "" || e.err != nil }

// mailbox takes a request's events to its reader. It has no bound, so the sender never waits.
type mailbox struct {
	ended atomic.Bool
	bell  chan struct{}

	mu     sync.Mutex
	unread []event
}

func newMailbox() *mailbox { return &mailbox{bell: make(chan struct{}, 1)} }

// send drops whatever comes after the first end.
func (m *mailbox) send(e event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended.Load() {
		return
	}
	m.unread = append(m.unread, e)
	m.ended.Store(e.isEnd())
	select {
	case m.bell <- struct{}{}:
	default:
	}
}

// receive waits for events. It may return none.
func (m *mailbox) receive() (events []event) {
	<-m.bell
	m.mu.Lock()
	defer m.mu.Unlock()
	events, m.unread = m.unread, nil
	return events
}

// unlessEnded calls f, and keeps the request from ending meanwhile. So f may read what the reader lent.
func (m *mailbox) unlessEnded(f func() error) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.ended.Load() {
		return errAbandoned
	}
	return f()
}

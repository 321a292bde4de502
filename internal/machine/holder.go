package machine

import "reflect"

// Holder is a device of a public package. It gets its method by embedding a Handle, and so exports nothing.
type Holder interface{ held() *Device }

// Handle makes a Holder of what embeds it.
type Handle struct{ device *Device }

// NewHandle returns the handle of d.
func NewHandle(d *Device) Handle { return Handle{d} }

func (h Handle) held() *Device { return h.device }

// DeviceOf returns nil if h is nil or empty.
func DeviceOf(h Holder) *Device {
	if v := reflect.ValueOf(h); !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil
	}
	return h.held()
}

package native

import "reflect"

// GivenName is the name that n was given, or "" if Node.Name would make one up.
func GivenName(n *Node) string { return reflect.ValueOf(n).Elem().FieldByName("name").String() }

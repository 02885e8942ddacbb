// Package genproto keeps google.golang.org/genproto in go.mod. Nothing imports it.
//
// That module held googleapis/rpc until May 2023. A caller whose graph still has such a version would
// find gRPC's imports in two modules, so go.mod raises it to one from after the split.
package genproto

import _ "google.golang.org/genproto/protobuf/field_mask"

// Package op is the registry: it defines every op, once.
//
// An op is a struct of plain attributes, in a file named for it, that implements
// [adapter.Op]. Its Define method checks the operands, and gives the result's type and
// shape, the kernel call, and each gradient with what that reads. Gorgonia's machines,
// ours and the rewriter all work from that definition. The functions of package ops,
// which document the maths, only resolve options into attributes.
//
// An elementwise op is a formula: see exp.go and mul.go. docs/adding-an-op.md has the steps.
package op

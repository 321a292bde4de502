// Package parity holds the tests that compare fusegrad with Python's libraries. They are skipped unless
// FUSEGRAD_PYTHON names a Python that has those libraries. Tests on real weights also need FUSEGRAD_MODELS,
// a folder that holds the models gpt2 and SmolLM2-135M-Instruct.
package parity

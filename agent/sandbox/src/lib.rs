//! Runs guests in wasmtime.

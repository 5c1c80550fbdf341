//! Runs Kubernetes operators as WebAssembly and swaps idle ones to disk.

//! Tests and benchmarks on a real API server.

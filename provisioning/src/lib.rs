//! The Hibernal workstation CLI.

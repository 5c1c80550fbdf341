//! The aggregated API behind the CLI.

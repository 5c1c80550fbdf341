//! The guests' way to the API server.

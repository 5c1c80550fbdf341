//! Each guest's in-memory network.
